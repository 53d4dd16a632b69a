# Written by `ectsearch cluster kuberay`, for KubeRay 1.6 or later. Once its pods are ready:
#   kubectl port-forward service/{{ name }}-head-svc 8265 &
#   export RAY_AUTH_TOKEN=$(kubectl get secret {{ name }} -o jsonpath='{.data.auth_token}' | base64 -d)
#   ectsearch submit --address http://127.0.0.1:8265 -- tune ect --data s3://BUCKET/data --out s3://BUCKET/runs/ect
# The optional secret {{ name }}-environment provides the pods' AWS_* and MLFLOW_* variables.
{% macro render_container(role, cpu_count, memory_gb, gpu_count) %}
- name: {{ role }}
  image: {{ image | yaml }}
  env:
    - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
    - {name: RAY_USAGE_STATS_REPORT_URL, value: disabled}
  envFrom:
    - secretRef: {name: {{ name }}-environment, optional: true}
  resources:
    limits:
      cpu: "{{ cpu_count }}"
      memory: {{ memory_gb }}Gi
      {%- if gpu_count +%}
      nvidia.com/gpu: "{{ gpu_count }}"
      {%- endif %}
{% endmacro %}
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: {{ name | yaml }}
spec:
  rayVersion: {{ ray_version | yaml }}
  authOptions:
    mode: token
  headGroupSpec:
    # The head node runs only the driver. Do not schedule it on a preemptible node.
    rayStartParams: {num-cpus: "0"}
    template:
      spec:
        containers:
          {{ render_container("head", 4, memory_gb, 0) | indent(10) }}
  workerGroupSpecs:
    - groupName: workers
      replicas: {{ node_count }}
      minReplicas: {{ node_count }}
      maxReplicas: {{ node_count }}
      rayStartParams: {}
      template:
        spec:
          containers:
            {{ render_container("worker", cpu_count, memory_gb, gpu_count) | indent(12) }}
