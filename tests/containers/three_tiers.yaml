# A visitors' book: nginx in front of an application that keeps its entries in PostgreSQL.
apiVersion: v1
kind: Secret
metadata: {name: db}
stringData: {password: correct-horse}
---
apiVersion: v1
kind: Service
metadata: {name: db}
spec:
  clusterIP: None
  selector: {app: db}
  ports: [{name: sql, port: 5432}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: db}
spec:
  serviceName: db
  selector: {matchLabels: {app: db}}
  template:
    metadata: {labels: {app: db}}
    spec:
      securityContext: {runAsUser: 999, fsGroup: 999}
      containers:
        - name: postgres
          image: postgres:15
          env:
            - {name: PGDATA, value: /var/lib/postgresql/data/pgdata}
            - {name: POSTGRES_PASSWORD, valueFrom: {secretKeyRef: {name: db, key: password}}}
          readinessProbe: {exec: {command: [pg_isready]}, periodSeconds: 1, timeoutSeconds: 30}
          volumeMounts: [{name: data, mountPath: /var/lib/postgresql/data}]
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: 1Gi}}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: app}
data:
  book: |
    #!/bin/sh
    printf 'Content-Type: text/plain\r\n\r\n'
    psql -qAt -v name="$QUERY_STRING" <<'SQL'
    CREATE TABLE IF NOT EXISTS visitors (name text);
    INSERT INTO visitors SELECT :'name' WHERE :'name' <> '';
    SELECT 'visitors: ' || coalesce(string_agg(name, ' ' ORDER BY name), 'none') FROM visitors;
    SQL
---
apiVersion: v1
kind: Service
metadata: {name: app}
spec:
  selector: {app: app}
  ports: [{port: 80, targetPort: http}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: app}
spec:
  replicas: 2
  progressDeadlineSeconds: 600
  selector: {matchLabels: {app: app}}
  template:
    metadata: {labels: {app: app}}
    spec:
      terminationGracePeriodSeconds: 1
      containers:
        - name: app
          image: postgres:15
          command: [httpd, -f, -h, /srv, -p, $(PORT)]
          env:
            - {name: PORT, value: "8080"}
            - {name: PGHOST, value: db-0.db}
            - {name: PGUSER, value: postgres}
            - {name: PGPASSWORD, valueFrom: {secretKeyRef: {name: db, key: password}}}
          ports: [{name: http, containerPort: 8080}]
          readinessProbe: {tcpSocket: {port: http}, periodSeconds: 1, timeoutSeconds: 30}
          volumeMounts: [{name: app, mountPath: /srv/cgi-bin}]
      volumes: [{name: app, configMap: {name: app, defaultMode: 0755}}]
---
apiVersion: v1
kind: ConfigMap
metadata: {name: front}
data:
  nginx.conf: |
    user nginx;
    events {}
    http {
        server {
            listen 80;
            location / { proxy_pass http://app/cgi-bin/; }
        }
    }
---
apiVersion: v1
kind: Service
metadata: {name: front}
spec:
  type: NodePort
  selector: {app: front}
  ports: [{port: 80}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: front}
spec:
  selector: {matchLabels: {app: front}}
  template:
    metadata: {labels: {app: front}}
    spec:
      containers:
        - name: nginx
          image: nginx
          volumeMounts: [{name: config, mountPath: /etc/nginx}]
      volumes: [{name: config, configMap: {name: front}}]
