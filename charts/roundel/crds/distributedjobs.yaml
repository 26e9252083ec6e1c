# Generated from runtime/roundel/job/ by `make crd`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: distributedjobs.roundel.dev
spec:
  group: roundel.dev
  scope: Namespaced
  names:
    kind: DistributedJob
    plural: distributedjobs
    singular: distributedjob
    shortNames:
    - dj
  versions:
  - name: v1alpha1
    served: true
    storage: true
    additionalPrinterColumns:
    - name: Phase
      type: string
      jsonPath: .status.phase
    - name: Workers
      type: integer
      jsonPath: .spec.workers
    - name: Step
      type: integer
      jsonPath: .status.step
    - name: Samples/s
      type: number
      jsonPath: .status.samplesPerSecond
    - name: Restarts
      type: integer
      jsonPath: .status.restarts
    - name: Reason
      type: string
      jsonPath: .status.conditions[?(@.type=="Running")].reason
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    subresources:
      status: {}
      scale:
        specReplicasPath: .spec.workers
        statusReplicasPath: .status.workers
        labelSelectorPath: .status.selector
    schema:
      openAPIV3Schema:
        description: Runs a command as the ranks of one distributed training job, across several pods.
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
          spec:
            properties:
              workers:
                default: 1
                description: The number of pods. Changing it replaces them all.
                maximum: 4096
                minimum: 1
                type: integer
              processesPerWorker:
                maximum: 256
                minimum: 1
                type: integer
                description: The number of ranks in each pod. By default the trainer's GPU limit, or else 1.
              checkpoint:
                properties:
                  claimName:
                    description: The claim to mount at /checkpoints.
                    maxLength: 253
                    minLength: 1
                    type: string
                  access:
                    default: RankZeroWrites
                    description: 'RankZeroWrites: worker 0 writes and all read, so several nodes need a ReadWriteMany
                      claim. RankZeroOnly: only worker 0 mounts the claim, and the others see an empty read-only folder.
                      AllWrite: every worker writes.'
                    enum:
                    - RankZeroWrites
                    - RankZeroOnly
                    - AllWrite
                    type: string
                  subPath:
                    maxLength: 253
                    type: string
                    description: The folder in the claim. By default it is unique to this job object. Set it to resume
                      a run.
                    x-kubernetes-validations:
                    - message: subPath must be a relative path of letters, digits, '.', '_', '-' and '=', with no '..'
                        in it
                      rule: self.matches('^[A-Za-z0-9_.=-]+(/[A-Za-z0-9_.=-]+)*/?$') && !self.contains('..')
                required:
                - claimName
                type: object
                description: Where checkpoints are kept.
              template:
                properties:
                  metadata:
                    properties:
                      labels:
                        type: object
                        additionalProperties:
                          type: string
                      annotations:
                        type: object
                        additionalProperties:
                          type: string
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  spec:
                    properties:
                      containers:
                        items:
                          properties:
                            name:
                              maxLength: 63
                              type: string
                            command:
                              items:
                                type: string
                              type: array
                            args:
                              items:
                                type: string
                              type: array
                            env:
                              items:
                                type: object
                                x-kubernetes-preserve-unknown-fields: true
                              type: array
                            ports:
                              items:
                                type: object
                                x-kubernetes-preserve-unknown-fields: true
                              type: array
                            resources:
                              properties:
                                limits:
                                  type: object
                                  x-kubernetes-preserve-unknown-fields: true
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                            volumeMounts:
                              items:
                                type: object
                                x-kubernetes-preserve-unknown-fields: true
                              type: array
                          required:
                          - name
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        maxItems: 64
                        minItems: 1
                        type: array
                      initContainers:
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      volumes:
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        type: array
                      securityContext:
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                      restartPolicy:
                        maxLength: 16
                        type: string
                      terminationGracePeriodSeconds:
                        type: integer
                    required:
                    - containers
                    type: object
                    x-kubernetes-validations:
                    - message: with several containers, name the one that trains 'trainer'
                      rule: size(self.containers) == 1 || self.containers.exists(c, c.name == 'trainer')
                    - message: 'the trainer needs a command: Roundel starts it once per rank, and cannot see the image''s
                        entrypoint'
                      rule: self.containers.all(c, size(self.containers) > 1 && c.name != 'trainer' || has(c.command)
                        && size(c.command) > 0)
                    - message: 'restartPolicy must be Never or absent: one pod cannot restart without the others'
                      rule: '!has(self.restartPolicy) || self.restartPolicy == ''Never'''
                    x-kubernetes-preserve-unknown-fields: true
                required:
                - spec
                type: object
                description: An ordinary pod template. The trainer is the container named 'trainer', or the only one.
            required:
            - template
            type: object
            x-kubernetes-validations:
            - message: processesPerWorker cannot change; only workers can. Delete the job and apply it again
              rule: 'has(self.processesPerWorker) ? has(oldSelf.processesPerWorker) && self.processesPerWorker == oldSelf.processesPerWorker
                : !has(oldSelf.processesPerWorker)'
            - message: checkpoint cannot change; only workers can. Delete the job and apply it again
              rule: 'has(self.checkpoint) ? has(oldSelf.checkpoint) && self.checkpoint == oldSelf.checkpoint : !has(oldSelf.checkpoint)'
            - message: template cannot change; only workers can. Delete the job and apply it again
              rule: 'has(self.template) ? has(oldSelf.template) && self.template == oldSelf.template : !has(oldSelf.template)'
          status:
            properties:
              phase:
                enum:
                - Pending
                - Running
                - Restarting
                - Suspended
                - Succeeded
                - Failed
                type: string
              conditions:
                items:
                  properties:
                    type:
                      type: string
                    status:
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                      type: string
                    reason:
                      type: string
                    message:
                      type: string
                    lastTransitionTime:
                      format: date-time
                      type: string
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - lastTransitionTime
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              observedGeneration:
                type: integer
              gang:
                type: integer
                description: Numbers the current set of pods, from 0.
              workers:
                type: integer
                description: The size of the current set of pods.
              selector:
                type: string
                description: Selects the job's pods.
              agentImage:
                type: string
                description: Fixed for the job's life, so that its agents always agree.
              restarts:
                type: integer
              startTime:
                format: date-time
                type: string
              completionTime:
                format: date-time
                type: string
              step:
                type: integer
              stepsPerSecond:
                type: number
                description: Recent while the job runs; then the whole run's mean.
              samplesPerSecond:
                type: number
                description: Over all ranks, and timed like stepsPerSecond.
              checkpoint:
                properties:
                  folder:
                    description: The folder in the claim. Give it as another job's subPath to resume there.
                    type: string
                  lastStep:
                    type: integer
                    description: The step of the newest checkpoint that this job has written.
                  resumedFromStep:
                    type: integer
                required:
                - folder
                type: object
              lastFailure:
                properties:
                  reason:
                    type: string
                  worker:
                    type: integer
                  rank:
                    type: integer
                  node:
                    type: string
                  exitCode:
                    type: integer
                  message:
                    type: string
                    description: The end of the error output.
                required:
                - reason
                type: object
            type: object
        required:
        - spec
        type: object
        x-kubernetes-validations:
        - message: the name must start with a letter, and hold at most 63 lower-case letters, digits and '-'
          rule: self.metadata.name.matches('^[a-z]([-a-z0-9]{0,61}[a-z0-9])?$')
