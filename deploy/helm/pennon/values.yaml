# The bucket and prefix that all replicas share, such as s3://data/catalog. Required.
root: ""
# A Secret whose keys become variables: PENNON_ADMIN_KEY, and any storage credentials. Required.
existingSecret: ""

image:
  # Where you pushed the image that the Dockerfile builds.
  repository: pennon
  # By default the chart's appVersion.
  tag: ""

replicas: 3

# Further settings, such as PENNON_PUBLIC_URL and PENNON_STS_ROLE_ARN.
env: {}

serviceAccount:
  # For the cloud's workload identity, such as eks.amazonaws.com/role-arn.
  annotations: {}

podAnnotations:
  prometheus.io/scrape: "true"
  prometheus.io/port: "2333"

service:
  type: ClusterIP
  port: 2333

resources:
  requests: { cpu: "1", memory: 2Gi }
  limits: { memory: 6Gi }
