{{- define "pennon.labels" -}}
app.kubernetes.io/name: pennon
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}
