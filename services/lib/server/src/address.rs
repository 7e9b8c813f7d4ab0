//! Where a server listens or a client dials.

use std::{
    fmt, io,
    net::{IpAddr, Ipv6Addr},
    path::PathBuf,
    str::FromStr,
};

use tokio::net::{TcpStream, UnixStream};
use tokio_util::either::Either;

/// The shortest `sun_path` among the supported platforms, less its terminator.
const MAX_SOCKET_PATH: usize = 103;

/// `HOST:PORT` or `unix:PATH`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Address {
    Tcp { host: String, port: u16 },
    Unix(PathBuf),
}

/// An open connection to an [`Address`].
pub type Connection = Either<TcpStream, UnixStream>;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum AddressError {
    #[error("expected HOST:PORT or unix:PATH")]
    Syntax,
    #[error("expected HOST:PORT or unix:PATH, with no scheme such as http://")]
    Scheme,
    #[error("the port must be a number from 0 to 65535")]
    Port,
    #[error("a Unix socket's path can have at most {MAX_SOCKET_PATH} bytes; choose a shorter one")]
    PathTooLong,
    #[error(
        "{0} is neither loopback nor a Unix socket, and there is no TLS; pass --tls-cert-file, or --insecure to do without"
    )]
    Exposed(Address),
}

impl Address {
    pub fn loopback(port: u16) -> Self {
        Self::Tcp {
            host: "127.0.0.1".to_owned(),
            port,
        }
    }

    pub fn unix(path: impl Into<PathBuf>) -> Result<Self, AddressError> {
        let path = path.into();
        match path.as_os_str().len() {
            0 => Err(AddressError::Syntax),
            1..=MAX_SOCKET_PATH => Ok(Self::Unix(path)),
            _ => Err(AddressError::PathTooLong),
        }
    }

    /// Refuses plain text that could leave this machine. Of host names only `localhost` passes, since what
    /// another resolves to can change.
    pub fn check_private(&self, insecure: bool) -> Result<(), AddressError> {
        let private = match self {
            Self::Unix(_) => true,
            Self::Tcp { host, .. } => {
                host == "localhost"
                    || host
                        .parse::<IpAddr>()
                        .is_ok_and(|ip| ip.to_canonical().is_loopback())
            }
        };
        if private || insecure {
            Ok(())
        } else {
            Err(AddressError::Exposed(self.clone()))
        }
    }

    pub async fn connect(&self) -> io::Result<Connection> {
        match self {
            Self::Unix(path) => Ok(Either::Right(UnixStream::connect(path).await?)),
            Self::Tcp { host, port } => {
                let stream = TcpStream::connect((host.as_str(), *port)).await?;
                stream.set_nodelay(true)?;
                Ok(Either::Left(stream))
            }
        }
    }

    /// The address as grpcurl wants it.
    pub fn grpcurl_target(&self) -> String {
        match self {
            Self::Unix(path) if path.is_absolute() => format!("unix://{}", path.display()),
            other => other.to_string(),
        }
    }
}

impl FromStr for Address {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        if let Some((scheme, path)) = text.split_once(':')
            && scheme.eq_ignore_ascii_case("unix")
        {
            return Self::unix(path.strip_prefix("//").unwrap_or(path));
        }
        if text.contains("://") {
            return Err(AddressError::Scheme);
        }
        let (host, port) = text.rsplit_once(':').ok_or(AddressError::Syntax)?;
        let port = port.parse().map_err(|_| AddressError::Port)?;
        let host = match host
            .strip_prefix('[')
            .and_then(|host| host.strip_suffix(']'))
        {
            Some(ip) if ip.parse::<Ipv6Addr>().is_ok() => ip,
            // ":8080" means every interface, as it does to Go programs.
            None if host.is_empty() => "0.0.0.0",
            None if host
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "-._".contains(c)) =>
            {
                host
            }
            _ => return Err(AddressError::Syntax),
        };
        Ok(Self::Tcp {
            host: host.to_ascii_lowercase(),
            port,
        })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
            Self::Tcp { host, port } if host.contains(':') => write!(f, "[{host}]:{port}"),
            Self::Tcp { host, port } => write!(f, "{host}:{port}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_parse_as_people_type_them() {
        for (typed, shown) in [
            (" LocalHost:80 ", "localhost:80"),
            ("[::1]:7", "[::1]:7"),
            (":7", "0.0.0.0:7"),
            ("unix:///run/a.sock", "unix:/run/a.sock"),
            ("UNIX:a.sock", "unix:a.sock"),
        ] {
            assert_eq!(typed.parse::<Address>().unwrap().to_string(), shown);
        }
    }

    #[test]
    fn bad_addresses_name_their_fault() {
        for (typed, error) in [
            ("host", AddressError::Syntax),
            ("unix:", AddressError::Syntax),
            ("::1:80", AddressError::Syntax),
            ("a b:80", AddressError::Syntax),
            ("host:99999", AddressError::Port),
            ("http://host:80", AddressError::Scheme),
            (
                &format!("unix:/{}", "x".repeat(200)),
                AddressError::PathTooLong,
            ),
        ] {
            assert_eq!(typed.parse::<Address>(), Err(error), "{typed}");
        }
    }

    #[test]
    fn only_loopback_and_sockets_are_private() {
        let private = |text: &str| {
            text.parse::<Address>()
                .unwrap()
                .check_private(false)
                .is_ok()
        };
        assert!(
            ["127.0.0.2:1", "[::1]:1", "localhost:1", "unix:/a"]
                .into_iter()
                .all(private)
        );
        assert!(
            ![
                "0.0.0.0:1",
                "[::]:1",
                ":1",
                "192.0.2.1:1",
                "localhost.example:1"
            ]
            .into_iter()
            .any(private)
        );
        assert_eq!(":1".parse::<Address>().unwrap().check_private(true), Ok(()));
    }
}
