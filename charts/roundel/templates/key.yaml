{{- $existing := lookup "v1" "Secret" .Release.Namespace (include "roundel.name" .) }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "roundel.metadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace | quote }}
data:
  key: {{ .Values.key | toString | b64enc | default (dig "data" "key" "" $existing) | default (randAlphaNum 48 | b64enc) | quote }}
