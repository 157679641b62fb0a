# Your own machines, on a private network. See docs/clusters.md.
# Each needs SSH, Docker with NVIDIA's container toolkit, and the same shared directory. Replace each CHANGE-ME.
cluster_name: unirank
auth_mode: token

provider:
  type: local
  head_ip: CHANGE-ME-head
  worker_ips: [CHANGE-ME-worker-1, CHANGE-ME-worker-2]

auth:
  ssh_user: CHANGE-ME
  ssh_private_key: ~/.ssh/CHANGE-ME  # a key for these machines alone: `ray up` copies it to the head

docker:
  image: CHANGE-ME/unirank:0.1.0  # built from cluster/Dockerfile
  container_name: unirank
  run_options:
    - --gpus all
    - --ulimit nofile=65536:65536
    - --volume /CHANGE-ME/shared:/shared  # for --storage /shared/unirank
  head_run_options:
    - --volume unirank-home:/root/.unirank  # on the head's own disk, because SQLite is unsafe on NFS

# The dashboard runs any job that it is sent. It stays on loopback, and `ray dashboard` reaches it through SSH.
head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
