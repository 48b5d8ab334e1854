"""Each script imports this first, since the libraries read their switches when they are imported."""

import os

os.environ.update(NNCF_CI="1", OPENVINO_TELEMETRY_OPTOUT="1", ORT_DISABLE_TELEMETRY="1")
