# Written by `ectsearch cluster cloud`. Check the region and the instance types: they are billed until `ray down`.
# After `ray up` has finished and the workers have joined:
#   ray dashboard {{ name }}-aws.yaml &
#   ectsearch submit --address http://127.0.0.1:8265 -- tune ect --data s3://BUCKET/data --out s3://BUCKET/runs/ect
cluster_name: {{ name | yaml }}
max_workers: {{ node_count }}

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false
auth:
  ssh_user: ubuntu

docker:
  image: {{ image | yaml }}
  container_name: {{ name | yaml }}
  run_options:
    - --ulimit nofile=65536:65536
    - --env RAY_AUTH_MODE=token
    - --env RAY_AUTH_TOKEN_PATH=/etc/ray-token
    - --env RAY_USAGE_STATS_ENABLED=0
    - --env RAY_USAGE_STATS_REPORT_URL=disabled
# Create the token first, with `ray get-auth-token --generate`.
file_mounts:
  /etc/ray-token: ~/.ray/auth_token

head_node_type: head
available_node_types:
  # The head node runs only the driver, and is not a spot instance.
  head:
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.2xlarge
  worker:
    resources: {}
    min_workers: {{ node_count }}
    max_workers: {{ node_count }}
    node_config:
      InstanceType: {{ "g5.2xlarge" if gpu_count else "m6i.2xlarge" }}
      InstanceMarketOptions: {MarketType: spot}

setup_commands: []
head_setup_commands: []
worker_setup_commands: []
head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address="$RAY_HEAD_IP:6379"
