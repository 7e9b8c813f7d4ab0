//! Where a server listens or a client dials.

use std::{
    fmt, io,
    net::{IpAddr, Ipv6Addr},
    path::PathBuf,
    str::FromStr,
};

use tokio::net::{TcpStream, UnixStream};
use tokio_util::either::Either;

/// The longest path of a Unix socket: the shortest `sun_path` among the supported platforms, less
/// its terminator.
const MAX_SOCKET_PATH: usize = 103;

/// `HOST:PORT` or `unix:PATH`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Address {
    /// A TCP port.
    Tcp {
        /// A host name or an IP address. An IPv6 address has no brackets.
        host: String,
        /// To a listener, 0 means any free port.
        port: u16,
    },
    /// The path of a Unix socket.
    Unix(PathBuf),
}

/// An open connection to an [`Address`].
pub type Connection = Either<TcpStream, UnixStream>;

/// Why an address cannot be parsed, or may not be used.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum AddressError {
    /// It has neither of the two forms.
    #[error("expected HOST:PORT or unix:PATH")]
    Syntax,
    /// It is a URL.
    #[error("expected HOST:PORT or unix:PATH, with no scheme such as http://")]
    Scheme,
    /// What follows the last colon is no port.
    #[error("the port must be a number from 0 to 65535")]
    Port,
    /// The path does not fit into a socket's address.
    #[error("a Unix socket's path can have at most {MAX_SOCKET_PATH} bytes; choose a shorter one")]
    PathTooLong,
    /// It is valid, but [`Address::check_private`] refuses it.
    #[error(
        "{0} is neither loopback nor a Unix socket, and there is no TLS; \
         pass --tls-cert-file, or --insecure to do without"
    )]
    Exposed(Address),
}

impl Address {
    /// That port of 127.0.0.1.
    pub fn loopback(port: u16) -> Self {
        Self::Tcp {
            host: "127.0.0.1".to_owned(),
            port,
        }
    }

    /// A Unix socket. It fails if the path is empty or too long for one.
    pub fn unix(path: impl Into<PathBuf>) -> Result<Self, AddressError> {
        let path = path.into();
        match path.as_os_str().len() {
            0 => Err(AddressError::Syntax),
            1..=MAX_SOCKET_PATH => Ok(Self::Unix(path)),
            _ => Err(AddressError::PathTooLong),
        }
    }

    /// Refuses an address whose traffic could leave this machine, unless `insecure` allows any.
    pub fn check_private(&self, insecure: bool) -> Result<(), AddressError> {
        if insecure || self.is_private() {
            Ok(())
        } else {
            Err(AddressError::Exposed(self.clone()))
        }
    }

    /// Of host names only `localhost` counts, since what another resolves to can change.
    fn is_private(&self) -> bool {
        let Self::Tcp { host, .. } = self else {
            return true;
        };
        match host.parse::<IpAddr>() {
            Ok(ip) => ip.to_canonical().is_loopback(),
            Err(_) => host == "localhost",
        }
    }

    /// Opens a connection without TLS. The caller sets the deadline.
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
        Ok(Self::Tcp {
            host: parse_host(host)?.to_ascii_lowercase(),
            port,
        })
    }
}

fn parse_host(text: &str) -> Result<&str, AddressError> {
    // ":8080" means every interface, as it does to Go programs.
    if text.is_empty() {
        return Ok("0.0.0.0");
    }
    let in_brackets = text
        .strip_prefix('[')
        .and_then(|rest| rest.strip_suffix(']'));
    let is_name_char = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
    match in_brackets {
        Some(ip) if ip.parse::<Ipv6Addr>().is_ok() => Ok(ip),
        None if text.chars().all(is_name_char) => Ok(text),
        _ => Err(AddressError::Syntax),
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
