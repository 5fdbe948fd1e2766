{{- $name := include "sliceprof.name" . }}
{{- /* Cluster-wide names carry the namespace, so that two releases never share one. */}}
{{- $prefix := printf "%s:%s" .Release.Namespace $name }}
{{- $labels := include "sliceprof.labels" (list . "coordinator") }}
{{- $account := list (dict "kind" "ServiceAccount" "name" (printf "%s-coordinator" $name) "namespace" .Release.Namespace) }}
{{- range $component := ternary (list "coordinator" "agent") (list "coordinator") .Values.agent.enabled }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "sliceprof.metadata" (list $ $component) | nindent 2 }}
  annotations: {{- toYaml (get $.Values $component).serviceAccount.annotations | nindent 4 }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $prefix }}-reviews
  labels: {{- $labels | nindent 4 }}
rules:
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
  - {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $prefix }}-reviews
  labels: {{- $labels | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "{{ $prefix }}-reviews"}
subjects: {{- toYaml $account | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $prefix }}-coordinator
  labels: {{- $labels | nindent 4 }}
rules:
  - {apiGroups: [sliceprof.dev], resources: [profilecaptures], verbs: [get, list, watch, delete]}
  - {apiGroups: [sliceprof.dev], resources: [profileschedules], verbs: [get, list, watch]}
  - {apiGroups: [sliceprof.dev], resources: [profilecaptures/status, profileschedules/status], verbs: [update]}
  - {apiGroups: [events.k8s.io], resources: [events], verbs: [create]}
  - {apiGroups: [""], resources: [pods], verbs: [get, list]}
  - {apiGroups: [batch], resources: [jobs], verbs: [get]}
  - {apiGroups: [apps], resources: [statefulsets], verbs: [get]}
  - {apiGroups: [jobset.x-k8s.io], resources: [jobsets], verbs: [get]}
  - {apiGroups: [leaderworkerset.x-k8s.io], resources: [leaderworkersets], verbs: [get]}
  - {apiGroups: [ray.io], resources: [rayclusters], verbs: [get]}
{{- range $namespace := default (list "") .Values.namespaces }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ ternary "ClusterRoleBinding" "RoleBinding" (empty $namespace) }}
metadata:
  name: {{ $prefix }}-coordinator
  {{- with $namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels: {{- $labels | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "{{ $prefix }}-coordinator"}
subjects: {{- toYaml $account | nindent 2 }}
{{- end }}
---
# Jobs under `sliceprof run`, sidecars and clients in pods find the coordinator's CA on its Service.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "sliceprof.metadata" (list . "run") | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [services], resourceNames: [{{ $name }}-coordinator], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "sliceprof.metadata" (list . "run") | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-run}
subjects:
  {{- range default (list "") .Values.namespaces }}
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: {{ printf "system:serviceaccounts:%s" . | trimSuffix ":" | quote }}}
  {{- end }}
{{- $read := list "get" "list" "watch" }}
{{- range $role, $verbs := dict "view" $read "edit" (concat $read (list "create" "update" "patch" "delete" "deletecollection")) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $prefix }}-{{ $role }}
  labels:
    {{- include "sliceprof.labels" (list $ "users") | nindent 4 }}
    {{- if $.Values.rbac.aggregateToDefaultRoles }}
    rbac.authorization.k8s.io/aggregate-to-{{ $role }}: "true"
    {{- end }}
rules:
  - {apiGroups: [sliceprof.dev], resources: [profilecaptures, profileschedules], verbs: {{ toJson $verbs }}}
{{- end }}
