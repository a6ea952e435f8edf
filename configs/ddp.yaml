# A whole model on each GPU. For `accelerate launch --config_file`.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: bf16
num_machines: 1
num_processes: 6
use_cpu: false
