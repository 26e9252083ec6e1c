{{- /* A template, and not in crds/, because Helm never upgrades what is there. */}}
{{- if .Values.clusterResources }}
{{ .Files.Get "files/distributedjobs.yaml" }}
{{- end }}
