apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "roundel.metadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace | quote }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "roundel.metadata" . | nindent 2 }}
rules:
  - apiGroups: [roundel.dev]
    resources: [distributedjobs]
    verbs: [get, list, watch]
  - apiGroups: [roundel.dev]
    resources: [distributedjobs/status, distributedjobs/finalizers]
    verbs: [update]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [services]
    verbs: [get, create, delete]
  - apiGroups: [""]
    resources: [secrets, events]
    verbs: [create]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "roundel.metadata" . | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ include "roundel.name" . }}
subjects:
  - kind: ServiceAccount
    name: {{ include "roundel.name" . }}
    namespace: {{ .Release.Namespace | quote }}
