//! A gRPC server with health and reflection, and the life of the process around it.

use std::{
    convert::Infallible,
    fs, io,
    os::unix::fs::{FileTypeExt, PermissionsExt},
    path::{Path, PathBuf},
};

use futures::future::{self, BoxFuture, FutureExt};
use tokio::{
    net::{TcpListener, UnixListener, UnixStream},
    signal::unix::{SignalKind, signal},
    sync::watch,
};
use tokio_stream::wrappers::UnixListenerStream;
use tonic::{body::Body, server::NamedService, service::Routes};
use tonic_health::ServingStatus;

use crate::{Address, AddressError, ServerArgs, admin, calls::Calls, incoming, tls};

const KEEPALIVE: std::time::Duration = std::time::Duration::from_secs(60);

const STANDARD_SERVICES: &[&str] = &[
    "grpc.health.v1.Health",
    "grpc.reflection.v1.ServerReflection",
    "grpc.reflection.v1alpha.ServerReflection",
];

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Address(#[from] AddressError),
    #[error(transparent)]
    Tls(#[from] tls::Error),
    #[error("cannot export traces: {0}")]
    Traces(String),
    #[error("cannot listen on {0}")]
    Listen(Address, #[source] io::Error),
    #[error("the gRPC server failed")]
    Grpc(#[from] tonic::transport::Error),
    #[error("cannot set up gRPC reflection")]
    Reflection(#[from] tonic_reflection::server::Error),
    #[error("the server failed")]
    Io(#[from] io::Error),
}

/// Switches gRPC health and `/readyz`. A server starts out not serving.
#[derive(Clone, Default)]
pub struct Health(watch::Sender<bool>);

impl Health {
    pub fn set(&self, serving: bool) {
        self.0
            .send_if_modified(|current| std::mem::replace(current, serving) != serving);
    }
}

/// A bound server that does not answer yet.
pub struct Server {
    listener: Listener,
    admin: Option<Listener>,
    routes: Routes,
    services: Vec<&'static str>,
    allowed: Vec<String>,
    health: Health,
}

impl Server {
    /// Starts logging and binds what the flags name, with `default` for a missing `--listen` and `callers` for a
    /// missing `--allow-peer`. `service` names the process in traces.
    pub async fn start(
        args: &ServerArgs,
        service: &str,
        default: Address,
        callers: &[&str],
    ) -> Result<Self, Error> {
        args.log.init(service).map_err(Error::Traces)?;
        args.tls.install()?;
        let address = args.listen.as_ref().unwrap_or(&default);
        for address in [Some(address), args.metrics_listen.as_ref()]
            .into_iter()
            .flatten()
        {
            address.check_private(args.may_leave_machine())?;
        }
        let mut server = Self::bind(address).await?;
        server.allowed = args.allow_peer.clone();
        server.allowed.extend(
            callers
                .iter()
                .filter(|_| args.allow_peer.is_empty())
                .map(ToString::to_string),
        );
        if let Some(address) = &args.metrics_listen {
            server.admin = Some(Listener::bind(address).await?);
        }
        Ok(server)
    }

    pub async fn bind(address: &Address) -> Result<Self, Error> {
        let listener = Listener::bind(address).await?;
        let (routes, services, allowed, health) = Default::default();
        Ok(Self {
            listener,
            admin: None,
            routes,
            services,
            allowed,
            health,
        })
    }

    pub fn health(&self) -> Health {
        self.health.clone()
    }

    pub fn with<S>(mut self, service: S) -> Self
    where
        S: tower::Service<http::Request<Body>, Response = http::Response<Body>, Error = Infallible>,
        S: NamedService + Clone + Send + Sync + 'static,
        S::Future: Send + 'static,
    {
        self.services.push(S::NAME);
        self.routes = self.routes.add_service(service);
        self
    }

    /// Serves, and does `work`, until SIGTERM or SIGINT or until the work ends. Nothing is drained: every farnode
    /// process must survive being killed at any instant, so a clean stop takes the same path.
    pub async fn run(self, work: impl Future<Output = ()>) -> Result<(), Error> {
        let stop = shutdown_signal()?;
        tokio::select! {
            result = self.serve() => result,
            () = work => Ok(()),
            () = stop => {
                tracing::info!("stopping");
                Ok(())
            }
        }
    }

    /// Serves until dropped.
    pub async fn serve(self) -> Result<(), Error> {
        let (reporter, health) = tonic_health::server::health_reporter();
        let reflection = || {
            let own = STANDARD_SERVICES.iter().chain(&self.services);
            own.fold(
                tonic_reflection::server::Builder::configure(),
                |builder, name| builder.with_service_name(*name),
            )
            .register_encoded_file_descriptor_set(farnode_proto::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
            .register_encoded_file_descriptor_set(tonic_reflection::pb::v1::FILE_DESCRIPTOR_SET)
            .register_encoded_file_descriptor_set(
                tonic_reflection::pb::v1alpha::FILE_DESCRIPTOR_SET,
            )
        };
        let (v1, v1alpha) = (reflection().build_v1()?, reflection().build_v1alpha()?);
        let routes = self
            .routes
            .add_service(health)
            .add_service(v1)
            .add_service(v1alpha);

        let mut serving = self.health.0.subscribe();
        let report = async |serving: bool| {
            let status = if serving {
                ServingStatus::Serving
            } else {
                ServingStatus::NotServing
            };
            for name in [""].iter().chain(&self.services) {
                reporter.set_service_status(name, status).await;
            }
        };
        let now = *serving.borrow_and_update();
        report(now).await;
        let keep_reporting = async {
            while serving.changed().await.is_ok() {
                let now = *serving.borrow_and_update();
                report(now).await;
            }
        };

        let admin_routes = admin::router(self.health.0.subscribe());
        let admin = async {
            match self.admin {
                Some(Listener::Tcp(listener)) => axum::serve(listener, admin_routes).await,
                Some(Listener::Unix(listener, _file)) => axum::serve(listener, admin_routes).await,
                None => future::pending().await,
            }
        };
        tracing::info!(address = %self.listener.address()?, version = crate::VERSION, tls = tls::installed().is_some(), "listening");
        let grpc = async {
            // Without pings, a caller whose machine has died would hold its watch for ever.
            let (server, calls) = (
                tonic::transport::Server::builder()
                    .http2_keepalive_interval(Some(KEEPALIVE))
                    .http2_keepalive_timeout(Some(KEEPALIVE)),
                Calls(routes.prepare()),
            );
            match self.listener {
                Listener::Tcp(listener) => {
                    server
                        .serve_with_incoming(
                            calls,
                            incoming::over_tcp(listener, self.allowed.into()),
                        )
                        .await
                }
                Listener::Unix(listener, _file) => {
                    server
                        .serve_with_incoming(calls, UnixListenerStream::new(listener))
                        .await
                }
            }
        };
        tokio::select! {
            result = grpc => Ok(result?),
            result = admin => Ok(result?),
            () = keep_reporting => Ok(()),
        }
    }
}

/// Lifts this process's limit on open files as far as it may, as Go programs do by themselves.
pub fn raise_file_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    let _ = setrlimit(
        Resource::Nofile,
        Rlimit {
            current: maximum,
            maximum,
        },
    );
}

/// Resolves on SIGTERM or SIGINT. Both are caught from this call on, not from the first poll.
pub fn shutdown_signal() -> io::Result<BoxFuture<'static, ()>> {
    let (mut terminate, mut interrupt) = (
        signal(SignalKind::terminate())?,
        signal(SignalKind::interrupt())?,
    );
    let either = async move {
        future::select(terminate.recv().boxed(), interrupt.recv().boxed()).await;
    };
    Ok(either.boxed())
}

enum Listener {
    Tcp(TcpListener),
    Unix(UnixListener, SocketFile),
}

impl Listener {
    async fn bind(address: &Address) -> Result<Self, Error> {
        match address {
            Address::Tcp { host, port } => TcpListener::bind((host.as_str(), *port))
                .await
                .map(Self::Tcp),
            Address::Unix(path) => Self::bind_unix(path).await,
        }
        .map_err(|error| Error::Listen(address.clone(), error))
    }

    async fn bind_unix(path: &Path) -> io::Result<Self> {
        // Only the socket of a dead server is replaced: never a live one, nor any other file.
        if fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket())
            && UnixStream::connect(path)
                .await
                .is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
        {
            fs::remove_file(path)?;
        }
        let listener = UnixListener::bind(path)?;
        fs::set_permissions(path, fs::Permissions::from_mode(0o600))?;
        Ok(Self::Unix(listener, SocketFile(path.to_owned())))
    }

    fn address(&self) -> io::Result<Address> {
        Ok(match self {
            Self::Unix(_, file) => Address::Unix(file.0.clone()),
            Self::Tcp(listener) => {
                let bound = listener.local_addr()?;
                Address::Tcp {
                    host: bound.ip().to_string(),
                    port: bound.port(),
                }
            }
        })
    }
}

/// Removes a Unix socket's file when its server ends.
struct SocketFile(PathBuf);

impl Drop for SocketFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_a_dead_socket_is_replaced() {
        let dir = tempfile::tempdir().unwrap();
        let at = |name| Address::Unix(dir.path().join(name));
        drop(std::os::unix::net::UnixListener::bind(dir.path().join("dead")).unwrap());
        let _live = Server::bind(&at("dead")).await.unwrap();
        assert!(Server::bind(&at("dead")).await.is_err());

        fs::write(dir.path().join("notes"), "keep").unwrap();
        assert!(Server::bind(&at("notes")).await.is_err());
        assert_eq!(
            fs::read_to_string(dir.path().join("notes")).unwrap(),
            "keep"
        );
    }
}
