""".pte files, for ExecuTorch with its XNNPACK delegate. Nothing here imports it before it is needed."""
