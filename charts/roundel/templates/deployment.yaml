apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "roundel.metadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace | quote }}
spec:
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels:
      {{- include "roundel.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "roundel.selector" . | nindent 8 }}
    spec:
      serviceAccountName: {{ include "roundel.name" . }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: operator
          image: {{ include "roundel.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          env:
            - name: ROUNDEL_AGENT_IMAGE
              value: {{ include "roundel.image" . | quote }}
            - name: ROUNDEL_OPERATOR_KEY
              valueFrom:
                secretKeyRef:
                  name: {{ include "roundel.name" . }}
                  key: key
            - name: POD_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
            # Without it kopf looks up the user's name, and crashes under a user ID that has none.
            - name: POD_ID
              valueFrom:
                fieldRef:
                  fieldPath: metadata.name
          ports:
            - name: health
              containerPort: 8080
          startupProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 1
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /healthz, port: health}
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{ toJson .Values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
