//! Chooses the proxy for a request to a cluster, by kubectl's rules.

use std::net::IpAddr;

use http::Uri;
use ipnet::IpNet;

/// How a cluster's proxy is chosen. It is not `Debug`, since a proxy's URL may hold a password.
#[derive(Clone)]
pub enum ProxyRule {
    Never,
    /// The kubeconfig's `proxy-url`, which holds for every address, whatever `NO_PROXY` says.
    Always(String),
    /// `HTTPS_PROXY` or `HTTP_PROXY`, except for loopback and what `NO_PROXY` names.
    Environment,
}

/// Names the setting that is at fault, and never its value.
#[derive(Debug, thiserror::Error)]
#[error("{0} must be [http[s]://][USER:PASSWORD@]HOST[:PORT]")]
pub struct BadProxy(&'static str);

impl ProxyRule {
    /// The proxy through which to reach `target`, if any.
    pub fn proxy_for(&self, target: &Uri) -> Result<Option<Uri>, BadProxy> {
        self.choose(target, |name| std::env::var(name).ok())
    }

    fn choose(
        &self,
        target: &Uri,
        environment: impl Fn(&str) -> Option<String>,
    ) -> Result<Option<Uri>, BadProxy> {
        match self {
            Self::Never => return Ok(None),
            Self::Always(url) => return parse(url).map(Some).ok_or(BadProxy("its proxy-url")),
            Self::Environment => {}
        }

        // The upper-case spelling comes first, and an empty variable counts as unset.
        let variable = |name: &str| {
            [name, &name.to_lowercase()]
                .into_iter()
                .filter_map(&environment)
                .find(|value| !value.is_empty())
        };
        let name = match target.scheme_str() {
            Some("http") => "HTTP_PROXY",
            _ => "HTTPS_PROXY",
        };
        let Some(url) = variable(name) else {
            return Ok(None);
        };
        let target = ProxiedHost::of(target);
        let exemptions = variable("NO_PROXY").unwrap_or_default().to_lowercase();
        let mut exemptions = exemptions.split(',').map(str::trim);
        if target.is_loopback() || exemptions.any(|entry| target.is_named_by(entry)) {
            return Ok(None);
        }
        parse(&url).map(Some).ok_or(BadProxy(name))
    }
}

fn parse(url: &str) -> Option<Uri> {
    let url = url.trim();
    let (scheme, rest) = url.split_once("://").unwrap_or(("http", url));
    let url: Uri = format!("{scheme}://{rest}").parse().ok()?;
    match url.scheme_str() {
        Some("http" | "https") => Some(url),
        _ => None,
    }
}

/// Where a request goes.
struct ProxiedHost {
    /// In lower case, and without the brackets of an IPv6 address.
    host: String,
    ip: Option<IpAddr>,
    port: u16,
}

impl ProxiedHost {
    fn of(url: &Uri) -> Self {
        let host = url.host().unwrap_or_default().trim_matches(['[', ']']);
        let default_port = match url.scheme_str() {
            Some("http") => 80,
            _ => 443,
        };
        Self {
            host: host.to_lowercase(),
            ip: host.parse().ok().map(|ip: IpAddr| ip.to_canonical()),
            port: url.port_u16().unwrap_or(default_port),
        }
    }

    fn is_loopback(&self) -> bool {
        self.host == "localhost" || self.ip.is_some_and(|ip| ip.is_loopback())
    }

    /// Whether an entry of `NO_PROXY` covers this host. An entry that makes no sense covers
    /// nothing.
    fn is_named_by(&self, entry: &str) -> bool {
        if entry == "*" {
            return true;
        }
        if let Ok(range) = entry.parse::<IpNet>() {
            return self.ip.is_some_and(|ip| range.contains(&ip));
        }
        if let Ok(ip) = entry.parse::<IpAddr>() {
            return self.ip == Some(ip);
        }
        let host = match entry.rsplit_once(':') {
            Some((host, port)) if port.parse() == Ok(self.port) => host,
            Some(_) => return false,
            None => entry,
        };
        if self.ip.is_some() {
            return host.trim_matches(['[', ']']).parse().ok() == self.ip;
        }
        // `example.com` covers itself and its subdomains; with `.` or `*.` before it, only those.
        match host.strip_prefix("*.").or(host.strip_prefix('.')) {
            Some(domain) => self.is_subdomain_of(domain),
            None => self.host == host || self.is_subdomain_of(host),
        }
    }

    fn is_subdomain_of(&self, domain: &str) -> bool {
        !domain.is_empty() && self.host.ends_with(&format!(".{domain}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(target: &str, variables: &[(&str, &str)]) -> Result<Option<String>, String> {
        let environment = |name: &str| {
            let (_, value) = variables.iter().find(|(key, _)| *key == name)?;
            Some(value.to_string())
        };
        match ProxyRule::Environment.choose(&target.parse().unwrap(), environment) {
            Ok(proxy) => Ok(proxy.map(|url| url.to_string())),
            Err(error) => Err(error.to_string()),
        }
    }

    #[test]
    fn loopback_and_what_no_proxy_names_are_reached_directly() {
        for (target, no_proxy, is_direct) in [
            ("https://127.0.0.2:6443", "", true),
            ("https://[::1]:6443", "", true),
            ("https://LocalHost", "", true),
            ("https://api.a.test", "", false),
            ("https://api.a.test", ", <local>,169.254/16,", false),
            ("https://api.a.test", "b.test, A.test,", true),
            ("https://a.test", "a.test", true),
            ("https://beta.test", "a.test", false),
            ("https://api.a.test", ".a.test", true),
            ("https://api.a.test", "*.a.test", true),
            ("https://a.test", ".a.test", false),
            ("https://a.test", "a.test:443", true),
            ("https://a.test:6443", "a.test:443", false),
            ("https://192.0.2.7", "b.test,*", true),
            ("https://192.0.2.7", "192.0.2.0/24", true),
            ("https://192.0.2.7", "192.0.2.8,2.7", false),
            ("https://192.0.2.7:6443", "192.0.2.7:6443", true),
            ("https://[2001:db8::1]", "2001:db8::1", true),
            ("https://[2001:db8::1]", "[2001:db8::1]:443", true),
        ] {
            let variables = [("HTTPS_PROXY", "proxy.test:3128"), ("no_proxy", no_proxy)];
            let proxy = chosen(target, &variables).unwrap();
            assert_eq!(proxy.is_none(), is_direct, "{target} with {no_proxy:?}");
        }
    }

    #[test]
    fn the_scheme_picks_the_variable_and_upper_case_comes_first() {
        let variables = [
            ("HTTP_PROXY", ""),
            ("http_proxy", "u:p@plain.test:1/"),
            ("HTTPS_PROXY", "https://upper.test"),
            ("https_proxy", "lower.test"),
        ];
        let proxy = |target| chosen(target, &variables).unwrap().unwrap();
        assert_eq!(proxy("http://a.test"), "http://u:p@plain.test:1/");
        assert_eq!(proxy("https://a.test"), "https://upper.test/");
        assert_eq!(chosen("https://a.test", &variables[..2]), Ok(None));
    }

    #[test]
    fn a_bad_proxy_fails_only_where_it_would_be_used() {
        for value in ["socks5://u:hunter2@proxy.test", "u:hunter2 @proxy.test"] {
            let variables = [("HTTPS_PROXY", value)];
            let error = chosen("https://a.test", &variables).unwrap_err();
            assert!(error.starts_with("HTTPS_PROXY") && !error.contains("hunter2"));
            assert_eq!(chosen("https://localhost", &variables), Ok(None));
        }
    }
}
