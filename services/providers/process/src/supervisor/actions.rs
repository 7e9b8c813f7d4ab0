//! Does what a probe or a hook says.

use std::time::Duration;

use farnode_proto::{
    provider::{Action, HttpAction, action::Kind},
    time::to_duration,
};
use farnode_server::{Address, crypto_provider, flags, text};
use tokio::io::{AsyncRead, AsyncReadExt};

use super::sandbox::{Sandbox, Wiring};

/// How much of a command's output is quoted.
const QUOTED_BYTES: u64 = 512;

/// How long a finished command's output is waited for.
const DRAIN: Duration = Duration::from_millis(100);

/// `Err` says how it failed.
pub async fn perform(
    sandbox: &Sandbox,
    action: Option<&Action>,
    timeout: Duration,
) -> Result<(), String> {
    let performed = async {
        match action.and_then(|action| action.kind.as_ref()) {
            Some(Kind::Exec(exec)) => run(sandbox, exec.command.clone()).await,
            Some(Kind::Http(http)) => {
                get(address(&http.host, http.port)?, http.clone(), timeout).await
            }
            Some(Kind::Tcp(tcp)) => address(&tcp.host, tcp.port)?
                .connect()
                .await
                .map(drop)
                .map_err(|error| format!("port {}: {error}", tcp.port)),
            Some(Kind::Grpc(grpc)) => check_grpc(&address("", grpc.port)?, &grpc.service, timeout)
                .await
                .map_err(|status| text::status(&status)),
            Some(Kind::Sleep(duration)) => {
                tokio::time::sleep(to_duration(Some(*duration))).await;
                Ok(())
            }
            None => Err("this provider does not know that kind of action".to_owned()),
        }
    };
    tokio::time::timeout(timeout, performed)
        .await
        .unwrap_or_else(|_| Err(format!("timed out after {}", flags::show(timeout))))
}

/// Pods share the machine's network, so the pod itself is on loopback.
fn address(host: &str, port: u32) -> Result<Address, String> {
    let port = u16::try_from(port)
        .ok()
        .filter(|port| *port > 0)
        .ok_or("the container has no port of that name")?;
    Ok(if host.is_empty() {
        Address::loopback(port)
    } else {
        Address::Tcp {
            host: host.to_owned(),
            port,
        }
    })
}

async fn run(sandbox: &Sandbox, command: Vec<String>) -> Result<(), String> {
    let (mut process, streams) = sandbox
        .spawn(command, Wiring::default())
        .await
        .map_err(|error| error.to_string())?;
    let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
    let output = async {
        tokio::join!(
            quote(Some(streams.stdout), &mut stdout),
            quote(streams.stderr, &mut stderr)
        );
    };
    match super::with_output(process.fate.exit(), output, DRAIN).await {
        0 => Ok(()),
        code => Err(format!(
            "exit code {code}: {}",
            String::from_utf8_lossy(&[stdout, stderr].concat())
        )),
    }
}

/// Keeps the start of a stream, and reads the rest so that its writer does not block.
async fn quote(source: Option<impl AsyncRead + Unpin>, start: &mut Vec<u8>) {
    if let Some(mut source) = source {
        let _ = (&mut source).take(QUOTED_BYTES).read_to_end(start).await;
        let _ = tokio::io::copy(&mut source, &mut tokio::io::sink()).await;
    }
}

/// A redirect counts as success, and is not followed.
async fn get(address: Address, http: HttpAction, timeout: Duration) -> Result<(), String> {
    let request = move || {
        let tls = ureq::tls::TlsConfig::builder()
            .disable_verification(true)
            .unversioned_rustls_crypto_provider(crypto_provider())
            .build();
        let config = ureq::Agent::config_builder()
            .timeout_global(Some(timeout))
            .proxy(None)
            .max_redirects(0)
            .http_status_as_error(false);
        let agent: ureq::Agent = config
            .tls_config(tls)
            .user_agent("kube-probe/farnode")
            .build()
            .into();
        let url = format!(
            "{}://{address}/{}",
            if http.https { "https" } else { "http" },
            http.path.strip_prefix('/').unwrap_or(&http.path)
        );
        let headers = http
            .headers
            .iter()
            .filter_map(|header| header.split_once(": "));
        let response = headers
            .fold(agent.get(url), |request, (name, value)| {
                request.header(name, value)
            })
            .call();
        match response
            .map_err(|error| format!("GET from {address}: {error}"))?
            .status()
            .as_u16()
        {
            200..400 => Ok(()),
            status => Err(format!("HTTP probe failed with statuscode: {status}")),
        }
    };
    tokio::task::spawn_blocking(request)
        .await
        .map_err(|error| error.to_string())?
}

async fn check_grpc(
    address: &Address,
    service: &str,
    timeout: Duration,
) -> Result<(), tonic::Status> {
    farnode_clients::check_health(
        farnode_clients::connect(address, "").await?,
        service,
        timeout,
    )
    .await
}
