//! How a registry is reached: at which address, with or without TLS, and through which proxy.

use std::net::IpAddr;

use oci_client::client::{Certificate, CertificateEncoding, ClientConfig, ClientProtocol};

use super::gate::PlainHttpGate;
use super::settings::{PullSettings, bare_address, parse_authorities};
use crate::error::ImageError;
use crate::name::{ImageName, split_port};

const LOOPBACK: &str = "localhost,127.0.0.0/8,::1";

/// `NO_PROXY=*` as reqwest needs it: there, `*` alone covers host names but no IP addresses.
const EVERY_HOST: &str = "*,0.0.0.0/0,::/0";

/// How one repository is reached.
pub(super) struct Route<'a> {
    /// `HOST[:PORT]` of the registry, or of its mirror.
    pub address: String,
    pub path: &'a str,
    pub tls: RegistryTls,
    pub settings: &'a PullSettings,
    pub gate: PlainHttpGate,
}

/// Whether a registry is spoken to with TLS.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum RegistryTls {
    Required,
    /// On loopback, plain HTTP follows if the registry does not speak TLS.
    IfSpoken,
    /// The operator has listed the registry for plain HTTP.
    Off,
}

impl<'a> Route<'a> {
    pub async fn new(name: &'a ImageName, settings: &'a PullSettings) -> Result<Self, ImageError> {
        let registry = name.registry.to_ascii_lowercase();
        let mirror = settings
            .mirrors
            .iter()
            .rfind(|mirror| mirror.registry == registry);
        let address = mirror.map_or(registry, |mirror| mirror.address.clone());

        let (host, _port) = split_port(&address);
        let mut listed = settings.plain_http.iter().map(|text| bare_address(text));
        let is_listed = listed.any(|listed| listed == address || listed == host);
        let tls = if is_loopback(host) {
            RegistryTls::IfSpoken
        } else if is_listed || mirror.is_some_and(|mirror| mirror.plain_http) {
            RegistryTls::Off
        } else {
            RegistryTls::Required
        };
        Ok(Self {
            address,
            path: &name.path,
            tls,
            settings,
            gate: PlainHttpGate::open().await?,
        })
    }

    /// The repository that is really asked, and whose credentials are sent.
    pub fn repository(&self) -> String {
        format!("{}/{}", self.address, self.path)
    }

    pub fn client_config(&self, protocol: ClientProtocol) -> Result<ClientConfig, ImageError> {
        let mut config = ClientConfig {
            protocol,
            read_timeout: Some(self.settings.stall_timeout),
            connect_timeout: Some(self.settings.stall_timeout),
            user_agent: concat!("farnode/", env!("CARGO_PKG_VERSION")),
            ..ClientConfig::default()
        };
        for pem in &self.settings.authorities {
            for certificate in parse_authorities(pem)? {
                config.extra_root_certificates.push(Certificate {
                    encoding: CertificateEncoding::Der,
                    data: certificate.to_vec(),
                });
            }
        }
        self.set_proxies(&mut config)?;
        Ok(config)
    }

    /// Some proxy is always set, since reqwest otherwise takes those of the environment.
    fn set_proxies(&self, config: &mut ClientConfig) -> Result<(), ImageError> {
        config.https_proxy = self.proxy("HTTPS_PROXY")?;
        if self.tls == RegistryTls::Off {
            config.http_proxy = self.proxy("HTTP_PROXY")?;
        }

        let mut direct = vec![LOOPBACK.to_owned()];
        if config.https_proxy.is_some() || config.http_proxy.is_some() {
            let exceptions = self.variable("NO_PROXY").unwrap_or_default();
            direct.extend(
                exceptions
                    .split([',', ' '])
                    .filter_map(|entry| self.exception(entry)),
            );
        }
        if config.http_proxy.is_none() {
            // Plain HTTP goes to the gate, except to the hosts that may have it.
            config.http_proxy = Some(self.gate.url.clone());
            let listed = self.settings.plain_http.iter();
            direct.extend(listed.map(|text| unbracketed_host(&bare_address(text))));
            if self.tls == RegistryTls::Off {
                direct.push(unbracketed_host(&self.address));
            }
        }
        config.no_proxy = Some(direct.join(","));
        Ok(())
    }

    /// Translates an entry of `NO_PROXY` from Go's syntax to reqwest's, which has no ports. It is
    /// `None` if the entry is for another port than the registry's.
    fn exception(&self, entry: &str) -> Option<String> {
        if entry == "*" {
            return Some(EVERY_HOST.to_owned());
        }
        let entry = entry.trim_start_matches('*').to_ascii_lowercase();
        let is_ipv6 = !entry.starts_with('[') && entry.matches(':').count() > 1;
        if is_ipv6 {
            return Some(entry);
        }

        let default_port = match self.tls {
            RegistryTls::Off => "80",
            _ => "443",
        };
        let (_, registry_port) = split_port(&self.address);
        let own_port = registry_port.unwrap_or(default_port);
        let (_, entry_port) = split_port(&entry);
        match entry_port {
            Some(port) if port != own_port => None,
            _ => Some(unbracketed_host(&entry)),
        }
    }

    /// The URL of the proxy that this variable names, or else `ALL_PROXY`.
    fn proxy(&self, name: &str) -> Result<Option<String>, ImageError> {
        let Some(proxy) = self.variable(name).or_else(|| self.variable("ALL_PROXY")) else {
            return Ok(None);
        };
        let url = match proxy.split_once("://") {
            Some(_) => proxy.to_owned(),
            None => format!("http://{proxy}"),
        };
        match reqwest::Url::parse(&url) {
            Ok(parsed) if matches!(parsed.scheme(), "http" | "https") => Ok(Some(url)),
            // A registry on loopback is never reached through a proxy, so a bad one does no harm.
            _ if self.tls == RegistryTls::IfSpoken => Ok(None),
            _ => Err(ImageError::new(format!(
                "{name} or ALL_PROXY is not the address of an HTTP proxy; \
                 write it as http://HOST:PORT (SOCKS is not supported)"
            ))),
        }
    }

    /// A proxy variable's value, by its name in upper or else in lower case. Blank counts as unset.
    fn variable(&self, name: &str) -> Option<&'a str> {
        let variables = &self.settings.proxy_variables;
        [name, &name.to_ascii_lowercase()]
            .into_iter()
            .filter_map(|name| variables.get(name))
            .map(|value| value.trim())
            .find(|value| !value.is_empty())
    }
}

fn unbracketed_host(address: &str) -> String {
    let (host, _port) = split_port(address);
    host.trim_matches(['[', ']']).to_owned()
}

fn is_loopback(host: &str) -> bool {
    let ip = host.trim_matches(['[', ']']).parse::<IpAddr>();
    host == "localhost" || ip.is_ok_and(|ip| ip.is_loopback())
}
