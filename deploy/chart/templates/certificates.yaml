{{- /* Certificates made by the chart. Those that the cluster has are kept, for as long as their authority is. */}}
{{- if and .Values.tls.enabled (not .Values.tls.certManager.enabled) }}
{{- $days := int .Values.tls.days }}
{{- $held := (lookup "v1" "Secret" .Release.Namespace (include "farnode.nameOf" (list . "ca"))).data | default dict }}
{{- $ca := dict }}
{{- if get $held "tls.key" }}
  {{- $ca = buildCustomCert (get $held "tls.crt") (get $held "tls.key") }}
{{- else }}
  {{- $ca = genCA (include "farnode.nameOf" (list . "ca")) $days }}
{{- end }}
---
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  {{- include "farnode.metadata" (list . "ca") | nindent 2 }}
data:
  tls.crt: {{ b64enc $ca.Cert }}
  tls.key: {{ b64enc $ca.Key }}
{{- range include "farnode.holders" . | splitList " " }}
{{- $this := list $ (printf "%s-tls" .) }}
{{- $data := (lookup "v1" "Secret" $.Release.Namespace (include "farnode.nameOf" $this)).data | default dict }}
{{- if ne (get $data "ca.crt") (b64enc $ca.Cert) }}
  {{- $identity := printf "farnode-%s" . }}
  {{- $made := genSignedCert $identity nil (list $identity) $days $ca }}
  {{- $data = dict "ca.crt" (b64enc $ca.Cert) "tls.crt" (b64enc $made.Cert) "tls.key" (b64enc $made.Key) }}
{{- end }}
---
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  {{- include "farnode.metadata" $this | nindent 2 }}
data: {{ toJson $data }}
{{- end }}
{{- end }}
