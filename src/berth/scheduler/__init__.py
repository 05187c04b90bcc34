"""The live loop: watch, decide, bind, report."""
