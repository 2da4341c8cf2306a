{{- if .Values.kubeProxyConfig }}
{{- $header := dict "apiVersion" "kubeproxy.config.k8s.io/v1alpha1" "kind" "KubeProxyConfiguration" }}
{{- /* The kubelet gives a node-critical pod this score, and a lower one would take another capability. */}}
{{- $defaults := dict "oomScoreAdj" -997 }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "shunt.metadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace }}
data:
  config.yaml: |
    {{- mergeOverwrite $defaults .Values.kubeProxyConfig $header | toYaml | nindent 4 }}
{{- end }}
