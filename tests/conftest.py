import os

# A real mesh on a machine with no accelerator. This must come before JAX starts.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
