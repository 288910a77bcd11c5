# For gRPC clients that call the servers directly, with a client certificate and a bearer token.
model: Qwen/Qwen3-8B
tls:
  secretName: servicer-tls
  verifyClients: true
secrets:
  apiKey: {name: servicer-keys}
  adminApiKey: {name: servicer-keys}
