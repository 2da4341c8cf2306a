{{- if .Values.kubeProxyConfig }}
{{- $header := dict "apiVersion" "kubeproxy.config.k8s.io/v1alpha1" "kind" "KubeProxyConfiguration" }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "shunt.metadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace }}
data:
  config.yaml: |
    {{- mergeOverwrite (dict) .Values.kubeProxyConfig $header | toYaml | nindent 4 }}
{{- end }}
