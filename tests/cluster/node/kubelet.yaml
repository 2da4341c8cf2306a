apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
# Only the test can reach a guest.
authentication:
  anonymous: {enabled: true}
  webhook: {enabled: false}
authorization: {mode: AlwaysAllow}
cgroupDriver: cgroupfs
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
runtimeRequestTimeout: 10m
clusterDNS: [10.96.0.10]
clusterDomain: cluster.local
resolvConf: ""
# There is no registry to pull an image from again.
imageGCHighThresholdPercent: 100
