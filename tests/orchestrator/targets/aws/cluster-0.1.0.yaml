# An autoscaling GPU cluster on AWS. docs/cluster.md explains it.
#   ordsweep cluster init && ordsweep cluster check && ray up cluster.yaml
#   ordsweep submit sweep.yaml

# ---- Set these, then run `ordsweep cluster init` ----
cluster_name: ordsweep
max_workers: 8
provider:
  region: us-east-1
  ordsweep:
    ssh_from: ""    # the addresses that you connect from, such as 203.0.113.0/24
    bucket: ""      # made if it does not exist; left empty, it is named after your account
    gpu_instance: &gpu_instance g6.xlarge
    spot_workers: &spot_workers 8
    on_demand_workers: &on_demand_workers 0
    store: ""       # postgresql://..., in place of SQLite on the head

    # ---- `ordsweep cluster init` fills in these ----
    machine_image: &machine_image ""
    head_image: &head_image rayproject/ray:2.61.0-py311-cpu
    worker_image: &worker_image rayproject/ray:2.61.0-py311-cu130
    head_role: &head_role ""
    worker_role: &worker_role ""
    security_group: &security_group ""
    wheel_folder: &wheel_folder ""

  # ---- The rest needs no change ----
  type: aws
  cache_stopped_nodes: false  # a stopped node's disk is still billed

auth_mode: token
auth: {ssh_user: ubuntu}
idle_timeout_minutes: 3
docker:
  image: *worker_image
  head_image: *head_image
  container_name: ordsweep
  run_options: ["--ulimit nofile=65536:65536"]

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # it takes no trials
    node_config: &head
      InstanceType: m6i.2xlarge  # each trial that runs at once takes 1.5 GB of the head's memory
      IamInstanceProfile: {Name: *head_role}
      ImageId: *machine_image
      SecurityGroupIds: [*security_group]
      MetadataOptions: {HttpTokens: required}
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200, VolumeType: gp3, Encrypted: true, DeleteOnTermination: true}
  on_demand:
    min_workers: 0
    max_workers: *on_demand_workers
    resources: {}  # Ray reads them from the instance type
    node_config: &worker
      <<: *head
      InstanceType: *gpu_instance
      IamInstanceProfile: {Name: *worker_role}
  spot:
    min_workers: 0
    max_workers: *spot_workers
    priority: 1  # on-demand workers start only when these are used up or cannot be had
    resources: {}
    node_config:
      <<: *worker
      InstanceMarketOptions: {MarketType: spot}

file_mounts:
  ~/ordsweep-wheel: *wheel_folder
setup_commands:
  - python -m pip install --quiet --requirement ~/ordsweep-wheel/requirements.txt
  - python -m pip install --quiet --force-reinstall --no-deps --no-index --find-links ~/ordsweep-wheel ordsweep
head_setup_commands: []
head_start_ray_commands:
  - ray stop
  - ordsweep cluster serve --detach
  - >-
    ray start --head --port=6379 --num-cpus=0 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
