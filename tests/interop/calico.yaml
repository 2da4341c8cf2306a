# What Calico's installer and its node's start-up would create, for Felix alone.
apiVersion: crd.projectcalico.org/v1
kind: ClusterInformation
metadata: {name: default}
spec: {datastoreReady: true, clusterType: "k8s,kdd"}
---
apiVersion: crd.projectcalico.org/v1
kind: Tier
metadata: {name: default}
spec: {order: 1000000, defaultAction: Deny}
---
apiVersion: crd.projectcalico.org/v1
kind: FelixConfiguration
metadata: {name: default}
spec:
  defaultEndpointToHostAction: Accept
  # In BIRD's place.
  programClusterRoutes: Enabled
  logFilePath: none
  metadataAddr: none
  usageReportingEnabled: false
  xdpEnabled: false
