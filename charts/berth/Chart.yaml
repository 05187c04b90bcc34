apiVersion: v2
name: berth
description: A scheduler for shared GPU clusters that places whole jobs on devices that are close together
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0"
