{{- /* What confines the taint service's rights to patch and to create pods. */}}
{{- define "farnode.podPolicy" -}}
{{- $root := index . 0 }}
{{- $name := include "farnode.clusterWideName" (slice . 0 2) }}
{{- $account := printf "system:serviceaccount:%s:%s" $root.Release.Namespace (include "farnode.nameOf" (list $root "taint")) }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ quote $name }}
  labels:
    {{- include "farnode.selector" (slice . 0 2) | nindent 4 }}
spec:
  policyName: {{ quote $name }}
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ quote $name }}
  labels:
    {{- include "farnode.selector" (slice . 0 2) | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [{{ index . 2 }}], resources: [pods]}
  matchConditions:
    - name: by-the-taint-service
      expression: {{ printf "request.userInfo.username == %s" (toJson $account) | quote }}
{{- end }}

{{- if include "farnode.overflows" . }}
{{- if semverCompare "<1.30.0-0" .Capabilities.KubeVersion.Version }}
  {{- fail "overflow.enabled needs Kubernetes 1.30 or newer, whose admission policies confine the right to patch pods" }}
{{- end }}
{{ include "farnode.podPolicy" (list . "overflow" "UPDATE") }}
  variables:
    - {name: spec, expression: "dyn(object.spec)"}
    - {name: oldSpec, expression: "dyn(oldObject.spec)"}
    - {name: tolerations, expression: "object.spec.?tolerations.orValue([])"}
    - {name: oldTolerations, expression: "oldObject.spec.?tolerations.orValue([])"}
    - {name: added, expression: "variables.tolerations.filter(t, !(t in variables.oldTolerations))"}
    - {name: labels, expression: "object.metadata.?labels.orValue({})"}
    - {name: oldLabels, expression: "oldObject.metadata.?labels.orValue({})"}
    - {name: annotations, expression: "object.metadata.?annotations.orValue({})"}
    - {name: oldAnnotations, expression: "oldObject.metadata.?annotations.orValue({})"}
    - {name: ownAnnotations, expression: "['farnode.dev/overflow-grant', 'controller.kubernetes.io/pod-deletion-cost']"}
  validations:
    - message: farnode may change nothing of a pod's spec but its tolerations
      expression: >-
        variables.spec.all(k, k == 'tolerations' || (k in variables.oldSpec && variables.spec[k] == variables.oldSpec[k]))
        && variables.oldSpec.all(k, k in variables.spec)
    - message: farnode may only add the toleration of an overflow provider
      expression: >-
        variables.oldTolerations.all(t, t in variables.tolerations)
        && variables.added.all(t, t.?key.orValue('') == 'virtual-kubelet.io/provider' && t.?operator.orValue('') == 'Equal'
          && t.?effect.orValue('') == 'NoSchedule' && t.?value.orValue('') in {{ toJson .Values.overflow.providers }})
    - message: farnode may add a toleration only to a pod without a node, in a namespace with farnode.dev/overflow=enabled
      expression: >-
        size(variables.added) == 0 || (!has(oldObject.spec.nodeName)
          && namespaceObject.metadata.?labels[?'farnode.dev/overflow'].orValue('').lowerAscii() == 'enabled')
    - message: farnode may change no label of a pod but farnode.dev/overflowed
      expression: >-
        variables.labels.all(k, k == 'farnode.dev/overflowed' || variables.oldLabels[?k] == variables.labels[?k])
        && variables.oldLabels.all(k, k == 'farnode.dev/overflowed' || k in variables.labels)
    - message: farnode may change no annotation of a pod but its grant and its deletion cost
      expression: >-
        variables.annotations.all(k, k in variables.ownAnnotations || variables.oldAnnotations[?k] == variables.annotations[?k])
        && variables.oldAnnotations.all(k, k in variables.ownAnnotations || k in variables.annotations)
    - message: farnode may not change a pod's owners, finalizers or generateName
      expression: >-
        dyn(object.metadata).?ownerReferences == dyn(oldObject.metadata).?ownerReferences
        && dyn(object.metadata).?finalizers == dyn(oldObject.metadata).?finalizers
        && object.metadata.?generateName == oldObject.metadata.?generateName
{{- if .Values.overflow.placeholders }}
{{- $class := include "farnode.clusterWideName" (list . "placeholder") }}
{{ include "farnode.podPolicy" (list . "placeholder" "CREATE") }}
  variables:
    # What a placeholder sets, and what the API server adds to every pod.
    - name: specFields
      expression: >-
        ['containers', 'securityContext', 'automountServiceAccountToken', 'enableServiceLinks', 'restartPolicy',
         'terminationGracePeriodSeconds', 'priorityClassName', 'priority', 'preemptionPolicy', 'schedulerName', 'nodeSelector',
         'tolerations', 'affinity', 'dnsPolicy', 'serviceAccount', 'serviceAccountName']
    - name: containerFields
      expression: >-
        ['name', 'image', 'imagePullPolicy', 'resources', 'securityContext', 'terminationMessagePath', 'terminationMessagePolicy']
  validations:
    - message: a placeholder has no volumes or pull secrets, and nothing else but requests and placement rules
      expression: dyn(object.spec).all(k, k in variables.specFields)
    - message: a placeholder has no environment, command, mounts or ports
      expression: object.spec.containers.all(c, dyn(c).all(k, k in variables.containerFields))
    - message: a placeholder has no token, and no account but the placeholders' own
      expression: >-
        !object.spec.?automountServiceAccountToken.orValue(true) && object.spec.?serviceAccountName.orValue('') == {{ include "farnode.nameOf" (list . "placeholder") | toJson }}
    - message: a placeholder has the image placeholder.invalid/none, and no privileges
      expression: >-
        object.spec.containers.all(c, c.image == 'placeholder.invalid/none' && !c.?securityContext.?allowPrivilegeEscalation.orValue(true))
    - message: a placeholder has the placeholders' PriorityClass and label, and does not pass for one of farnode's own pods
      expression: >-
        object.spec.?priorityClassName.orValue('') == {{ toJson $class }}
        && 'farnode.dev/placeholder' in object.metadata.?labels.orValue({})
        && !object.metadata.labels.exists(k, k.startsWith('app.kubernetes.io/'))
---
# The default account may have pull secrets, which the API server would add to a placeholder.
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "farnode.metadata" (list . "placeholder") | nindent 2 }}
automountServiceAccountToken: false
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: {{ quote $class }}
  labels:
    {{- include "farnode.selector" (list . "placeholder") | nindent 4 }}
value: {{ .Values.overflow.placeholderPriority | default -11 | int }}
preemptionPolicy: Never
description: farnode's placeholder pods, which look for room for overflowed replicas
{{ include "farnode.role" (list . "taint" .Release.Namespace (include "farnode.rules.placeholders" .) ":placeholders") }}
{{- end }}
{{- end }}
