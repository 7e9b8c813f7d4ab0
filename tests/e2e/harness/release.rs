//! A Helm release whose Deployments run as processes, each on a loopback address of its own.

use std::{
    collections::BTreeMap,
    fs,
    path::PathBuf,
    sync::{Arc, Mutex},
};

use k8s_openapi::api::core::v1::Secret;
use tokio::net::{TcpListener, TcpStream};

use super::*;

#[derive(Clone)]
pub struct Replica {
    pub name: String,
    pub component: String,
    pub ip: String,
    generation: u64,
}

pub struct Release {
    pub rig: Rig,
    helm: PathBuf,
    replicas: Arc<Mutex<Vec<Replica>>>,
    /// The address of each component's Service.
    services: BTreeMap<String, String>,
    addresses: u8,
}

impl Release {
    /// In a namespace that admits only restricted pods.
    pub async fn new(cluster: &'static Shared, name: &str) -> Self {
        let rig = Rig::bare(cluster, name).await;
        rig.namespace(name).await;
        rig.namespace("system").await;
        rig.patch(
            "namespaces",
            "system",
            json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}}),
        )
        .await;
        Self {
            rig,
            helm: program(programs::HELM).await,
            replicas: Arc::default(),
            services: BTreeMap::new(),
            addresses: 0,
        }
    }

    pub async fn helm(&self, verb: &str, values: Value) -> Output {
        let mut command = Command::new(&self.helm);
        let file = self.rig.dir.join("values.json");
        fs::write(&file, values.to_string()).unwrap();
        command
            .args([verb, "farnode", "--namespace=system"])
            .env("HOME", &self.rig.dir);
        if verb != "uninstall" {
            command
                .arg(source("deploy/chart"))
                .arg("--values")
                .arg(file);
        }
        run(command.env("KUBECONFIG", &self.rig.cluster.kubeconfig)).await
    }

    pub fn replicas(&self) -> Vec<Replica> {
        self.replicas.lock().unwrap().clone()
    }

    pub fn service(&self, component: &str) -> &str {
        &self.services[component]
    }

    /// Writes a Secret's files into a directory.
    pub async fn secret(&self, name: &str) -> PathBuf {
        let secret: Secret = serde_json::from_value(
            self.rig
                .get("/api/v1/namespaces/system/secrets", name)
                .await,
        )
        .unwrap();
        let dir = self.rig.dir.join("secrets").join(name);
        fs::create_dir_all(&dir).unwrap();
        for (key, value) in secret.data.unwrap() {
            fs::write(dir.join("new"), value.0)
                .and_then(|()| fs::rename(dir.join("new"), dir.join(key)))
                .unwrap();
        }
        dir
    }

    fn new_address(&mut self) -> String {
        self.addresses += 1;
        let [.., high, low] = std::process::id().to_be_bytes();
        format!("127.{}.{low}.{}", high | 128, self.addresses)
    }

    /// Does what the Deployments' strategies say, until every replica is up to date and ready.
    pub async fn roll(&mut self) {
        let mut deployments = self
            .rig
            .list("/apis/apps/v1/namespaces/system/deployments", "")
            .await;
        deployments.sort_by_key(|deployment| !name_of(deployment).contains("cache"));
        let component = |deployment: &Value| {
            text(&deployment["metadata"]["labels"]["app.kubernetes.io/component"]).to_owned()
        };
        for deployment in &deployments {
            self.expose(&component(deployment)).await;
        }
        for deployment in &deployments {
            let component = component(deployment);
            let generation = deployment["metadata"]["generation"].as_u64().unwrap();
            let stops_old_first = deployment["spec"]["strategy"]["type"] == "Recreate";
            let (current, mut old): (Vec<_>, Vec<_>) = self
                .replicas()
                .into_iter()
                .filter(|own| own.component == component)
                .partition(|own| own.generation == generation);
            for _ in current.len() as u64..deployment["spec"]["replicas"].as_u64().unwrap() {
                if stops_old_first && let Some(old) = old.pop() {
                    self.stop(&old).await;
                }
                self.start(
                    &component,
                    generation,
                    &deployment["spec"]["template"]["spec"],
                )
                .await;
                if let Some(old) = old.pop() {
                    self.stop(&old).await;
                }
            }
        }
    }

    /// Passes each connection to the Service's port on to the newest replica.
    async fn expose(&mut self, component: &str) {
        if self.services.contains_key(component) {
            return;
        }
        let service = self
            .rig
            .get(
                "/api/v1/namespaces/system/services",
                &format!("farnode-{component}"),
            )
            .await;
        let ip = self.new_address();
        let port = service["spec"]["ports"][0]["port"].to_string();
        let listener = TcpListener::bind(format!("{ip}:{port}")).await.unwrap();
        self.services
            .insert(component.to_owned(), format!("{ip}:{port}"));
        let replicas = self.replicas.clone();
        let component =
            text(&service["spec"]["selector"]["app.kubernetes.io/component"]).to_owned();
        tokio::spawn(async move {
            while let Ok((mut caller, _)) = listener.accept().await {
                let chosen = replicas
                    .lock()
                    .unwrap()
                    .iter()
                    .rfind(|replica| replica.component == component)
                    .cloned();
                let Some(address) = chosen.map(|replica| format!("{}:{port}", replica.ip)) else {
                    continue;
                };
                tokio::spawn(async move {
                    tokio::io::copy_bidirectional(
                        &mut caller,
                        &mut TcpStream::connect(address).await?,
                    )
                    .await
                });
            }
        });
    }

    async fn start(&mut self, component: &str, generation: u64, pod: &Value) {
        let ip = self.new_address();
        let container = &pod["containers"][0];
        let name = format!("{component}-{}", self.addresses);
        // All that differs from a real pod: its addresses, and where its files are.
        let mut swaps = vec![
            ("0.0.0.0".to_owned(), ip.clone()),
            ("$(POD_IP)".to_owned(), ip.clone()),
        ];
        for (component, address) in &self.services {
            swaps.push((
                format!("farnode-{component}.system.svc"),
                address.split(':').next().unwrap().to_owned(),
            ));
        }
        for mount in items(&container["volumeMounts"]) {
            let volume = items(&pod["volumes"])
                .iter()
                .find(|volume| volume["name"] == mount["name"])
                .unwrap();
            let dir = match volume["secret"]["secretName"].as_str() {
                Some(name) => self.secret(name).await,
                None => self.rig.dir.clone(),
            };
            swaps.push((
                format!("={}/", text(&mount["mountPath"])),
                format!("={}/", dir.display()),
            ));
        }
        let swap = |text: &str| {
            swaps.iter().fold(format!("={text}"), |text, (from, to)| {
                text.replace(from, to)
            })[1..]
                .to_owned()
        };
        let mut command = std::process::Command::new(FARNODE);
        command.args(
            items(&container["command"])
                .iter()
                .skip(1)
                .chain(items(&container["args"]))
                .map(|arg| swap(text(arg))),
        );
        command
            .env_clear()
            .envs(NO_RESYNCS)
            .env("PATH", std::env::var_os("PATH").unwrap());
        command.envs(
            items(&container["env"])
                .iter()
                .map(|variable| (text(&variable["name"]), swap(text(&variable["value"])))),
        );
        let account = text(&pod["serviceAccountName"]);
        if self
            .rig
            .get("/api/v1/namespaces/system/serviceaccounts", account)
            .await["automountServiceAccountToken"]
            == true
        {
            command.env(
                "KUBECONFIG",
                self.rig.kubeconfig_of("system", account).await,
            );
        }
        self.rig.adopt(&name, command);

        let port = |wanted: &Value| {
            items(&container["ports"])
                .iter()
                .find(|port| port["name"] == *wanted)
                .unwrap()["containerPort"]
                .to_string()
        };
        for probe in [&container["livenessProbe"], &container["readinessProbe"]] {
            if let Some(get) = probe.get("httpGet") {
                eventually(async || {
                    http_get(&format!("{ip}:{}", port(&get["port"])), text(&get["path"])).await
                })
                .await;
            } else if let Some(socket) = probe.get("tcpSocket") {
                until(&name, async || {
                    TcpStream::connect(format!("{ip}:{}", port(&socket["port"])))
                        .await
                        .is_ok()
                })
                .await;
            }
        }
        self.replicas.lock().unwrap().push(Replica {
            name,
            component: component.to_owned(),
            ip,
            generation,
        });
    }

    /// Fails if the API server has ever refused the replica a request.
    pub async fn stop(&self, replica: &Replica) {
        self.replicas
            .lock()
            .unwrap()
            .retain(|other| other.name != replica.name);
        let metrics = http_get(&format!("{}:9090", replica.ip), "/metrics").await;
        assert!(
            metrics.is_ok() || replica.component.starts_with("provider"),
            "{metrics:?}"
        );
        self.rig.terminate(&replica.name).await;
        let log = self.rig.log(&replica.name);
        assert!(
            !metrics.unwrap_or_default().contains("code=\"403\"") && !log.contains("forbidden"),
            "{} lacks a permission:\n{log}",
            replica.name
        );
    }
}
