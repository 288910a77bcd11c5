# A small model with no GPU, for trying the chart out.
model: distilbert/distilgpt2
gpu:
  count: 0
shm:
  size: 1Gi
resources:
  requests: {cpu: 2, memory: 4Gi}
