{{- if .Values.monitoring.prometheusOperator }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "farnode.metadata" (list . "metrics") | nindent 2 }}
    {{- range $key, $value := .Values.monitoring.labels }}
    {{ quote $key }}: {{ quote $value }}
    {{- end }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: farnode
      app.kubernetes.io/instance: {{ quote .Release.Name }}
  # The rules and the dashboard take the job to be the service.
  jobLabel: app.kubernetes.io/component
  podMetricsEndpoints:
    # Overflow's label `namespace` is a tenant's, and must not be replaced by that of our pod.
    - {port: metrics, honorLabels: true}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "farnode.metadata" (list . "alerts") | nindent 2 }}
    {{- range $key, $value := .Values.monitoring.labels }}
    {{ quote $key }}: {{ quote $value }}
    {{- end }}
spec:
  {{- .Files.Get "monitoring/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "farnode.metadata" (list . "dashboard") | nindent 2 }}
    grafana_dashboard: "1"
data:
  farnode.json: {{ .Files.Get "monitoring/dashboard.json" | quote }}
{{- end }}
