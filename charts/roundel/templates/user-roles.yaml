{{- if .Values.clusterResources }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: roundel-view
  labels:
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [roundel.dev]
    resources: [distributedjobs, distributedjobs/status, distributedjobs/scale]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: roundel-edit
  labels:
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - apiGroups: [roundel.dev]
    resources: [distributedjobs, distributedjobs/scale]
    verbs: [create, update, patch, delete, deletecollection]
{{- end }}
