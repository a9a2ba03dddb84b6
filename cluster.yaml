# This file describes an autoscaling GPU cluster on AWS. docs/cluster.md explains it. To use it, run:
#   ordsweep cluster init && ordsweep cluster check && ray up cluster.yaml
#   ordsweep submit sweep.yaml

# ---- Set these, then run `ordsweep cluster init` ----
cluster_name: ordsweep-USER  # `cluster init` replaces USER with a mark of yours, so that no colleague has this name.
max_workers: 10  # This limit is for all kinds together. What `cpu_workers` leaves of it is for workers with GPUs.
provider:
  region: us-east-1
  ordsweep:
    ssh_from: ""    # the addresses that you connect from, such as 203.0.113.0/24
    bucket: ""      # This S3 bucket is created if need be. If you leave it empty, it gets a name of your own.
    gpu_instance: &gpu_instance g6.xlarge
    second_gpu_instance: &second_gpu_instance g5.xlarge  # These two are tried when AWS has no spot gpu_instance.
    third_gpu_instance: &third_gpu_instance g4dn.xlarge
    spot_workers: &spot_workers 8            # This limit is for each of the three instance types.
    on_demand_workers: &on_demand_workers 8  # These cost more. Set 0 to wait for spot workers instead.
    cpu_instance: &cpu_instance m6i.2xlarge  # Trials that need no GPU, such as frozen heads, run on this type.
    cpu_workers: &cpu_workers 2
    price_per_hour: ""  # Give the price of one worker for an hour, and `ordsweep plan --cluster` estimates the cost.
    store: ""       # Give a postgresql://... address to keep the runs there, and not in SQLite on the head node.

    # ---- `ordsweep cluster init` fills in these values ----
    gpus_per_worker: ""
    machine_image: &machine_image ""
    head_image: &head_image rayproject/ray:VERSION
    worker_image: &worker_image rayproject/ray:VERSION
    head_role: &head_role ""
    worker_role: &worker_role ""
    security_group: &security_group ""
    wheel_folder: &wheel_folder ""

  # ---- The rest needs no change ----
  type: aws
  cache_stopped_nodes: false  # Idle nodes are terminated, because a stopped node's disk is still billed.

auth_mode: token
auth: {ssh_user: ubuntu}
idle_timeout_minutes: 10  # Setting up a new worker may take as long, and is billed too.
upscaling_speed: 0  # Ray asks for one node of a type every 5 s. If it asked for several, it would miss a partial refusal.
docker:
  image: *worker_image
  head_image: *head_image
  container_name: ordsweep
  run_options: ["--ulimit nofile=65536:65536"]
  worker_run_options:
    - --env NVIDIA_VISIBLE_DEVICES=all  # Without this, only a CUDA image would see the GPUs.
    - --ulimit memlock=-1  # NCCL locks the memory through which the workers of one trial talk.

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # This keeps trials off the head node.
    node_config: &head
      InstanceType: m6i.2xlarge  # The head node's memory limits how many trials run at once.
      IamInstanceProfile: {Name: *head_role}
      ImageId: *machine_image
      SecurityGroupIds: [*security_group]
      MetadataOptions: {HttpTokens: required}
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200, VolumeType: gp3, Throughput: 500, Encrypted: true, DeleteOnTermination: true}
  on_demand:
    min_workers: 0
    max_workers: *on_demand_workers
    resources: {}  # Ray works out the CPUs and GPUs from the instance type.
    node_config: &worker
      <<: *head
      InstanceType: *gpu_instance
      IamInstanceProfile: {Name: *worker_role}
  spot:
    min_workers: 0
    max_workers: *spot_workers
    priority: 3  # The highest priority is tried first. When AWS refuses a type, the head node moves on to the next.
    resources: {}
    node_config: &spot
      <<: *worker
      InstanceMarketOptions: {MarketType: spot}
  second_spot:
    min_workers: 0
    max_workers: *spot_workers
    priority: 2
    resources: {}
    node_config: {<<: *spot, InstanceType: *second_gpu_instance}
  third_spot:
    min_workers: 0
    max_workers: *spot_workers
    priority: 1
    resources: {}
    node_config: {<<: *spot, InstanceType: *third_gpu_instance}
  cpu:
    min_workers: 0
    max_workers: *cpu_workers
    resources: {}
    docker: {worker_image: *head_image}
    node_config: {<<: *worker, InstanceType: *cpu_instance}

file_mounts:
  ~/ordsweep-wheel: *wheel_folder
setup_commands:
  - python -m pip install --quiet --no-cache-dir --requirement ~/ordsweep-wheel/requirements.txt
  - python -m pip install --quiet --force-reinstall --no-deps --no-index --find-links ~/ordsweep-wheel ordsweep
head_setup_commands: []
head_start_ray_commands:
  - ray stop
  - ordsweep cluster serve --detach
  - >-
    RAY_worker_niceness=0 ray start --head --port=6379 --num-cpus=0 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - RAY_worker_niceness=0 ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
