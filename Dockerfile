# Any Debian-like base with Python 3.11 or later and its venv module will do.
ARG BASE=python:3.11-slim

FROM $BASE AS build
WORKDIR /source
COPY . .
# py-rattler downloads the sandbox's programs and Helm, which nothing in a cluster runs.
RUN python3 -m venv /opt/berth \
 && /opt/berth/bin/pip install --no-cache-dir --constraint constraints.txt '.[agent]' \
 && /opt/berth/bin/pip uninstall --yes py-rattler pip

FROM $BASE
COPY --from=build /opt/berth /opt/berth
ENV PATH=/opt/berth/bin:$PATH
USER 65532:65532
ENTRYPOINT ["berth"]
