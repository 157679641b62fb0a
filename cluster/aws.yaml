# An on-demand head, and up to eight spot GPU workers that start when trials wait. See docs/clusters.md.
# Replace each CHANGE-ME. Credentials come from the instance profiles, so none belongs in this file.
cluster_name: unirank
max_workers: 8
upscaling_speed: 4
idle_timeout_minutes: 5
auth_mode: token

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false  # `ray down` terminates the instances, so that no disk is left to pay for

auth:
  ssh_user: ubuntu

docker:
  image: CHANGE-ME/unirank:0.1.0  # built from cluster/Dockerfile
  container_name: unirank
  run_options: ["--ulimit nofile=65536:65536", "--env AWS_REGION=us-west-2"]
  worker_run_options: ["--gpus all"]

head_node_type: head
available_node_types:
  # Prepares the data and keeps the study's journal, so it is never a spot instance.
  head:
    resources: {CPU: 16}
    node_config:
      InstanceType: m6i.4xlarge
      ImageId: &image ami-CHANGE-ME  # Ubuntu with Docker and a current NVIDIA driver
      IamInstanceProfile: {Name: unirank-head}
      MetadataOptions: {HttpTokens: required}
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 500, VolumeType: gp3, Encrypted: true}}
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 8, GPU: 1}
    node_config:
      InstanceType: g6e.2xlarge
      ImageId: *image
      IamInstanceProfile: {Name: unirank-worker}
      MetadataOptions: {HttpTokens: required}
      InstanceMarketOptions: {MarketType: spot}
      BlockDeviceMappings:  # a checkpoint is written to this disk before its upload to S3
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3, Throughput: 500, Encrypted: true}}

setup_commands: []  # the image has everything; Ray's defaults would install into it
head_setup_commands: []
worker_setup_commands: []

# The dashboard runs any job that it is sent. It stays on loopback, and `ray dashboard` reaches it through SSH.
head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
