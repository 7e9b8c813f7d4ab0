//! moto, which stands in for AWS on loopback.

use std::{
    net::TcpStream,
    process::Command,
    sync::{Arc, LazyLock},
    time::{Duration, Instant},
};

use farnode_dev::{control_plane::free_port, process::LoggedProcess};

use crate::fixtures::*;

pub const REGION: &str = "eu-west-1";

/// moto's own extra for its server would bring the libraries of every service that it has.
const PACKAGES: [&str; 3] = ["moto==5.2.7", "flask==3.1.3", "flask-cors==6.1.0"];

/// Statics are never dropped, so the janitor ends this one when the test process ends.
pub static MOTO: LazyLock<Arc<Moto>> = LazyLock::new(|| Moto::start("moto"));

pub struct Moto {
    pub url: String,
    _process: LoggedProcess,
}

/// A client that goes straight to loopback, and keeps no connection beyond a test's runtime.
pub fn http() -> reqwest::Client {
    let _ = (*farnode_server::crypto_provider())
        .clone()
        .install_default();
    let builder = reqwest::Client::builder().no_proxy().tls_certs_only([]);
    builder.timeout(PATIENCE).build().unwrap()
}

/// The text of the first element of that name.
pub fn element<'a>(xml: &'a str, name: &str) -> &'a str {
    let (_, rest) = xml.split_once(&format!("<{name}>")).expect(xml);
    rest.split('<').next().unwrap()
}

impl Moto {
    pub fn start(name: &str) -> Arc<Self> {
        let python = venv::install(&PACKAGES).join("bin/python");
        let port = free_port().unwrap();
        let mut command = Command::new(python);
        command
            .args([
                "-m",
                "moto.server",
                "--host",
                "127.0.0.1",
                "--port",
                &port.to_string(),
            ])
            .env_clear()
            .env("HOME", &SHARED.dir)
            .env("AWS_EC2_METADATA_DISABLED", "true")
            .env("MOTO_EC2_LOAD_DEFAULT_AMIS", "false");
        let mut process =
            LoggedProcess::start(name, command, &SHARED.dir, &SHARED.janitor).unwrap();

        let began = Instant::now();
        while TcpStream::connect(("127.0.0.1", port)).is_err() {
            process.check().unwrap();
            assert!(began.elapsed() < PATIENCE, "moto does not listen");
            std::thread::sleep(Duration::from_millis(100));
        }
        Arc::new(Self {
            url: format!("http://127.0.0.1:{port}"),
            _process: process,
        })
    }

    pub async fn sqs(&self, action: &str, parameters: Value) -> Value {
        let request = http()
            .post(&self.url)
            .header("content-type", "application/x-amz-json-1.0")
            .header("x-amz-target", format!("AmazonSQS.{action}"))
            .body(parameters.to_string());
        serde_json::from_str(&send("sqs", request).await).unwrap()
    }

    /// Calls a service that takes a form and answers in XML.
    pub async fn query(&self, service: &str, action: &str, parameters: &[(&str, &str)]) -> String {
        let form = form_urlencoded::Serializer::new(String::new())
            .append_pair("Action", action)
            .extend_pairs(parameters)
            .finish();
        let request = http()
            .post(&self.url)
            .header("content-type", "application/x-www-form-urlencoded")
            .body(form);
        send(service, request).await
    }

    /// From now on moto checks each call's signature, and its caller's IAM policy.
    pub async fn enforce_iam(&self) {
        let request = http().post(format!("{}/moto-api/reset-auth", self.url));
        let response = request
            .header("content-type", "text/plain")
            .body("0")
            .send()
            .await;
        response.unwrap().error_for_status().unwrap();
    }
}

/// moto reads the service and the region from a signature, which it does not check by default.
async fn send(service: &str, request: reqwest::RequestBuilder) -> String {
    let signature = format!(
        "AWS4-HMAC-SHA256 Credential=test/20300101/{REGION}/{service}/aws4_request, \
         SignedHeaders=host, Signature=0"
    );
    let response = request
        .header("authorization", signature)
        .send()
        .await
        .unwrap();
    let status = response.status();
    let body = response.text().await.unwrap();
    assert!(status.is_success(), "moto answered {status}: {body}");
    body
}
