image:
  # Where you pushed or imported the image that `cargo xtask image` writes.
  repository: localhost/shunt
  # Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# replace: kube-proxy is gone, and shunt serves its ports. coexist: kube-proxy still runs.
mode: replace
# The API server's own addresses, such as https://192.0.2.1:6443. Replace mode needs at least one.
apiServers: []
# The range of all pods' addresses, one for each family, separated by a comma.
clusterCIDR: ""
# Serve only Services with this value of the service.kubernetes.io/service-proxy-name label.
serviceProxyName: ""

# Each is the flag of the same name. Empty means the flag's default.
forwarding: ""
algorithm: ""
socketLB: ""
connectedUDP: ""
externalPath: ""
routing: ""
# Forward established outside flows from the NIC's driver, where it has native XDP.
xdp: false
# Steer new TCP connections away from backends that refuse them or do not answer. See docs/failover.md.
failover: true
# Export metrics for each Service, and for up to 1,000 backends.
serviceMetrics: false
logFormat: ""
logLevel: ""
# Which externalIPs of Services are served: [all], [none], or ranges such as [203.0.113.0/24]. Empty means all, unless
# kubeProxyConfig turns the feature gate AllowServiceExternalIPs off.
externalIPs: []
# Where to look for a service mesh's control plane, on a kernel without BTF. Empty means istio-system, linkerd,
# kuma-system and consul.
meshNamespaces: []
# Before Linux 6.6, how long an idle new pod's device is left free for the CNI bandwidth plugin. Empty means 2m. Set it
# to 0s if no pod has bandwidth annotations.
podDeviceWait: ""
# Any other flags of `shunt run`, such as --exclude-devices=docker0.
extraArgs: []

loadBalancer:
  # Give LoadBalancer Services addresses from these ranges, such as [192.168.1.240-192.168.1.250], and announce them on
  # the local network. [nodes] gives them the nodes' own addresses. Empty means off. See docs/load-balancer.md.
  pool: []

# Fields of a KubeProxyConfiguration. Replace mode sets the conntrack sysctls as kube-proxy does, to its defaults unless
# `conntrack` here says otherwise. For example, `conntrack: {maxPerCore: 0}` leaves nf_conntrack_max alone.
kubeProxyConfig: {}

# Probes and metrics. Two releases on one node need different ports.
statusPort: 10266

podMonitor:
  # Needs the Prometheus operator. Opens the status port on all of the node's addresses.
  enabled: false
  interval: 30s
  labels: {}

# On the host.
hostPaths:
  # The cgroup v2 mount: /sys/fs/cgroup/unified on a host that also has cgroup v1.
  cgroup: /sys/fs/cgroup
  bpffs: /sys/fs/bpf
  run: /run/shunt
  # Where the container runtime mounts pods' network namespaces. Used only if connected UDP is translated at connect.
  netns: /run/netns

# A second DaemonSet, which removes the rules that a stopped kube-proxy has left on each node. See docs/migration.md.
removeKubeProxy:
  # kube-proxy's own image, such as registry.k8s.io/kube-proxy:v1.34.3. Empty means no such DaemonSet.
  image: ""
  # How long each node waits for connections that need those rules, as IPVS's do. Those still open then break.
  timeout: 10m

# Run `shunt cleanup` on every node in place of the agent: the first half of uninstalling.
cleanup: false

resources:
  requests:
    cpu: 50m
    memory: 64Mi
priorityClassName: system-node-critical
nodeSelector:
  kubernetes.io/os: linux
tolerations:
  - operator: Exists
affinity: {}
podAnnotations: {}
podLabels: {}
maxUnavailable: 1
