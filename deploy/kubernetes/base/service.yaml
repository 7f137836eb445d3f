apiVersion: v1
kind: Service
metadata:
  name: ckptd
spec:
  clusterIP: None
  # A Pod is not ready once its trainer has exited, while ckptd still serves the last save.
  publishNotReadyAddresses: true
  selector:
    ckptd: enabled
  ports:
    - {name: grpc, port: 7420}
    - {name: https, port: 7421}
