# A Walsh model's layers, gradients and optimiser state, shared out over the GPUs. Train with `--optimizer adamw`.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
mixed_precision: bf16
num_machines: 1
num_processes: 6
use_cpu: false
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_transformer_layer_cls_to_wrap: WalshLayer
  fsdp_reshard_after_forward: true
  fsdp_activation_checkpointing: true
  # So that a checkpoint holds one model.safetensors, which `export` reads.
  fsdp_state_dict_type: FULL_STATE_DICT
