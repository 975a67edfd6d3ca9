//! Which requests may carry a secret.

use percent_encoding::percent_decode_str;
use sha2::{Digest, Sha256};
use wildmatch::WildMatch;

use super::rules::AllowedHost;
use super::{EgressRules, Endpoint};
use crate::config::{Policy, Secret, Settings};
use crate::error::{self, ErrorCode};
use crate::text::{self, pattern};

/// Servers and the proxies in front of them may each decode a path once.
const MAX_DECODINGS: usize = 4;

/// The verdicts on one entry of `secrets`.
#[derive(Debug, Clone)]
pub struct SecretRule {
    /// The sandbox's variable.
    pub name: String,
    /// What that holds. It depends on the name alone, so it is the same on every worker, and says nothing of the value.
    pub placeholder: String,
    hosts: Vec<AllowedHost>,
    methods: Option<Vec<String>>,
    paths: Option<Vec<WildMatch>>,
}

/// `path` in the one spelling of RFC 3986, section 6.2.2, but for its dot segments.
fn normalise(path: &str) -> String {
    let respell = |found: &regex::Captures<'_>| {
        let escape = found.get_match().as_str();
        match percent_decode_str(escape).next() {
            Some(byte) if byte.is_ascii_alphanumeric() || b"-._~".contains(&byte) => {
                char::from(byte).to_string()
            }
            _ => escape.to_uppercase(),
        }
    };
    pattern!("%[0-9A-Fa-f]{2}").replace_all(path, respell).into_owned()
}

/// Whether any server could read `path` as leaving a folder that it names. Servers differ, so such a path matches nothing.
fn may_climb(path: &str) -> bool {
    let mut path = path.to_owned();
    for _ in 0..MAX_DECODINGS {
        let decoded = percent_decode_str(&path).decode_utf8_lossy().into_owned();
        if decoded == path {
            return pattern!(r"[/\\]\s*\.[.\s]*([/\\;?#]|$)|[\x00-\x1f\x{fffd}]").is_match(&path);
        }
        path = decoded;
    }
    true
}

impl SecretRule {
    /// The error is what is wrong with `secret`, and how to write it.
    fn new(name: &str, secret: &Secret) -> Result<Self, String> {
        let host = |written: &String| match AllowedHost::parse(written.trim()) {
            _ if written.contains('@') => Err("an entry of hosts has a login; remove that".into()),
            Ok(host) if !host.is_a_range() => Ok(host),
            _ => Err(format!(
                "{} under hosts is not valid; write a name, *.name or one address, with :port if you wish, and no scheme or path",
                text::name(written)
            )),
        };
        let method = |written: &String| match pattern!("^[A-Za-z-]+$").is_match(written) {
            true => Ok(written.to_uppercase()),
            false => Err(format!("{} under methods is not one, as GET is", text::name(written))),
        };
        let path = |written: &String| match pattern!(r"^/[!-~&&[^?#]]*$").is_match(written) {
            true if !may_climb(written) => Ok(WildMatch::new(&normalise(written))),
            _ => Err(format!(
                "{} under paths is not valid; write it as a URL has it, from its first slash, with * for any text and with no query",
                text::name(written)
            )),
        };
        let lists = [Some(&secret.hosts), secret.methods.as_ref(), secret.paths.as_ref()];
        if lists.into_iter().flatten().any(Vec::is_empty) {
            return Err(
                "it needs hosts, and methods and paths need an entry if they are set".into()
            );
        }
        let digest = hex::encode(Sha256::digest(name));
        Ok(Self {
            name: name.into(),
            placeholder: format!("ak-placeholder-{name}-{}", digest.get(..8).unwrap_or_default()),
            hosts: secret.hosts.iter().map(host).collect::<Result<_, _>>()?,
            methods: secret
                .methods
                .as_ref()
                .map(|all| all.iter().map(method).collect())
                .transpose()?,
            paths: secret.paths.as_ref().map(|all| all.iter().map(path).collect()).transpose()?,
        })
    }

    /// Fails unless each secret of `settings` is well formed. A secret opens no host, so a `policy` must permit one of its own.
    pub fn check_all(settings: &Settings, policy: Option<&Policy>) -> error::Result<()> {
        let rules = policy.map(|policy| EgressRules::new(policy, settings));
        for (name, secret) in &settings.secrets {
            let failed = |problem| {
                ErrorCode::BadConfig.error(format!("secrets.{}: {problem}", text::name(name)))
            };
            let hosts = Self::new(name, secret).map_err(failed)?.hosts;
            if rules.iter().any(|rules| !hosts.iter().any(|host| rules.permits_any_of(host))) {
                return Err(failed(
                    "it has no effect, since the policy permits none of its hosts".into(),
                )
                .with_hint("set network_egress: allowlist, and add them to network_allow"));
            }
        }
        Ok(())
    }

    /// Those of a block that has been checked.
    pub fn all(settings: &Settings) -> impl Iterator<Item = Self> {
        settings.secrets.iter().filter_map(|(name, secret)| Self::new(name, secret).ok())
    }

    /// Whether `endpoint` is one of its hosts.
    pub fn is_for(&self, endpoint: &Endpoint) -> bool {
        self.hosts.iter().any(|host| host.has(endpoint))
    }

    /// Whether one of its hosts is an address in `network`.
    pub fn is_within(&self, network: ipnet::IpNet) -> bool {
        let network = AllowedHost::parse(&network.to_string());
        network.is_ok_and(|network| self.hosts.iter().any(|host| host.overlaps(&network)))
    }

    /// Whether only some of a host's requests may carry it.
    pub fn is_limited(&self) -> bool {
        self.methods.is_some() || self.paths.is_some()
    }

    /// Whether this request may carry it.
    pub fn permits(&self, endpoint: &Endpoint, method: &str, path: &str) -> bool {
        let has_path = |paths: &Vec<WildMatch>| {
            let normal = normalise(path);
            !may_climb(path) && paths.iter().any(|listed| listed.matches(&normal))
        };
        self.is_for(endpoint)
            && self.methods.iter().all(|methods| methods.iter().any(|listed| listed == method))
            && self.paths.iter().all(has_path)
    }

    /// Such as `GET requests to https://api.example.com at /v1/*`.
    pub fn scope(&self) -> String {
        let methods = self.methods.iter().map(|methods| methods.join(", ") + " ");
        let hosts = self.hosts.iter().map(|host| format!("https://{}", host.written));
        let paths = self.paths.iter().map(|paths| {
            format!(" at {}", Vec::from_iter(paths.iter().map(ToString::to_string)).join(", "))
        });
        format!(
            "{}requests to {}{}",
            String::from_iter(methods),
            Vec::from_iter(hosts).join(", "),
            String::from_iter(paths)
        )
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;

    fn rule(secret: Value) -> Result<SecretRule, String> {
        SecretRule::new("KEY", &serde_json::from_value(secret).unwrap())
    }

    fn at(authority: &str) -> Endpoint {
        Endpoint::parse(authority, Some(443)).unwrap()
    }

    fn has_path(listed: &str, path: &str) -> bool {
        let rule = rule(json!({"hosts": ["a.example"], "paths": [listed]})).unwrap();
        rule.permits(&at("a.example"), "GET", path)
    }

    #[test]
    fn a_path_is_matched_in_any_spelling_and_never_once_it_could_climb() {
        for path in ["/v1/", "/v1/a/b", "/%761/a", "/v1/a%2fb", "/v1/.env", "/v1/a..b", "/v1/a...b"]
        {
            assert!(has_path("/v1/*", path), "{path}");
        }
        for path in [
            "/v1",
            "/v10/a",
            "/V1/a",
            "//v1/a",
            "/v1%2Fa",
            "/v1/../admin",
            "/v1/%2e%2E/admin",
            "/v1/..%2fadmin",
            "/v1/%252e%252e/admin",
            "/v1/..;/admin",
            "/v1/..\\admin",
            "/v1/..",
            "/v1/.%00./admin",
            "/v1/%c0%ae%c0%ae/admin",
            "/v1/..%20/admin",
        ] {
            assert!(!has_path("/v1/*", path), "{path}");
        }
        assert!(has_path("/projects/a%2fb/*", "/projects/a%2Fb/issues"));
    }

    #[test]
    fn a_rule_that_could_not_mean_what_it_says_is_refused() {
        for secret in [
            json!({}),
            json!({"hosts": ["*"]}),
            json!({"hosts": ["*.com"]}),
            json!({"hosts": ["0.0.0.0/0"]}),
            json!({"hosts": ["https://a.example"]}),
            json!({"hosts": ["a.example"], "methods": []}),
            json!({"hosts": ["a.example"], "methods": ["GET POST"]}),
            json!({"hosts": ["a.example"], "paths": ["v1/*"]}),
            json!({"hosts": ["a.example"], "paths": ["/refs?service=git-upload-pack"]}),
        ] {
            assert!(rule(secret.clone()).is_err(), "{secret}");
        }
        assert!(!rule(json!({"hosts": ["me:hunter2@a.example"]})).unwrap_err().contains("hunter2"));
    }

    proptest! {
        #[test]
        fn only_the_listed_name_and_those_below_a_wildcard_are_its_hosts(
            before in "([a-z]{1,3}\\.?){0,2}", after in "(\\.?[a-z]{1,3}){0,2}", port in 440u16..446,
        ) {
            let name = format!("{before}api.example{after}");
            let endpoint = at(&format!("{}:{port}", name.to_uppercase()));
            let has = |host: &str| rule(json!({"hosts": [host]})).unwrap().is_for(&endpoint);

            prop_assert_eq!(has("api.example"), name == "api.example");
            prop_assert_eq!(has("api.example:443"), name == "api.example" && port == 443);
            prop_assert_eq!(has("*.api.example"), before.ends_with('.') && after.is_empty());
        }

        #[test]
        fn a_permitted_path_stays_in_its_folder_however_a_server_reads_it(
            rest in "(\\.|%2e|%252E|/|%2F|\\\\|%5c|;|a){0,9}", decodings in 0usize..4,
        ) {
            let path = format!("/v1/{rest}");
            let decode = |path: String, _| percent_decode_str(&path).decode_utf8_lossy().into_owned();
            let read = pattern!(";[^/]*").replace_all(&(0..decodings).fold(path.clone(), decode), "").into_owned();
            let resolved = url::Url::parse(&format!("https://a.example{read}")).unwrap();

            prop_assert!(!has_path("/v1/*", &path) || resolved.path().starts_with("/v1/"), "{}", resolved);
        }
    }
}
