# A small model with no GPU, behind the router, for trying the chart out.
model: distilbert/distilgpt2
gpu:
  count: 0
shm:
  size: 1Gi
resources:
  requests: {cpu: 2, memory: 6Gi}
router:
  enabled: true
  replicas: 1
