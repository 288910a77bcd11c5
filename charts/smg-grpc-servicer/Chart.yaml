apiVersion: v2
name: smg-grpc-servicer
description: SGLang's schedulers behind a gRPC gateway, with a router, autoscaling and monitoring
type: application
# Both follow smg_grpc_servicer.__version__.
version: 2.0.0
appVersion: "2.0.0"
# gRPC probes and a disruption budget's unhealthyPodEvictionPolicy are both on from 1.27.
kubeVersion: ">=1.27.0-0"
