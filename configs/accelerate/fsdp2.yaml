# Shards the trainable weights, and the optimizer's and the rule's state. Give --num_processes, the number of GPUs.
distributed_type: FSDP
compute_environment: LOCAL_MACHINE
num_processes: 2
mixed_precision: "no" # The learner chooses bf16 where it is faster.
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_state_dict_type: FULL_STATE_DICT
  fsdp_cpu_ram_efficient_loading: false
  fsdp_offload_params: false
