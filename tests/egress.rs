//! The egress proxy's verdicts. Nothing here resolves a name or opens a connection.
#![cfg(test)]

mod common;

use std::net::{IpAddr, Ipv4Addr};

use ak_sandbox::config::{Egress, Policy, Settings, from_json};
use ak_sandbox::policy::egress::{EgressRules, Endpoint, Refusal};
use proptest::prelude::*;

fn policy(entries: &[&str]) -> Policy {
    let network_allow = entries.iter().map(|entry| entry.to_string()).collect();
    Policy { network_egress: Egress::Allowlist, network_allow, ..Policy::default() }
}

fn rules(entries: &[&str]) -> EgressRules {
    EgressRules::new(&policy(entries), &Settings::default())
}

fn at(authority: &str) -> Endpoint {
    Endpoint::parse(authority, Some(80)).unwrap()
}

#[test]
fn an_endpoint_has_one_spelling() {
    for (written, read) in [
        ("API.Example.com.:443", "api.example.com:443"),
        ("bücher.example", "xn--bcher-kva.example:80"),
        ("_dmarc.example.com", "_dmarc.example.com:80"),
        ("127.1", "127.0.0.1:80"),
        ("2130706433", "127.0.0.1:80"),
        ("0x7f.0.0.01:08", "127.0.0.1:8"),
        ("169.254.43518.", "169.254.169.254:80"),
        ("[::FFFF:a9fe:a9fe]", "169.254.169.254:80"),
        ("[2001:DB8:0::1]:22", "[2001:db8::1]:22"),
    ] {
        assert_eq!(at(written).to_string(), read);
    }
    let long = "a.".repeat(127) + "com";
    for written in [
        "",
        ":80",
        "a:0",
        "a:65536",
        "a:",
        "a:+1",
        "a..b",
        ".a",
        "a b",
        "a\0.b",
        "a\r\nb",
        "a\n",
        "a%2eb",
        "u@a",
        "a/b",
        "[fe80::1%25eth0]",
        "::1",
        "*.a.b",
        "1.2.3.4.5",
        &long,
    ] {
        assert_eq!(Endpoint::parse(written, Some(80)), None, "{written:?}");
    }
}

#[test]
fn only_what_is_listed_is_permitted() {
    let rules = rules(&[
        " API.example.com. ",
        "*.example.org:443",
        "192.0.2.9/24",
        "198.51.100.7:5432",
        "2001:db8::/48",
        "[2001:db8:1::/48]:22",
    ]);
    assert_eq!(rules.problems, [""; 0]);
    for (authority, verdict) in [
        ("api.example.com:8443", Ok(())),
        ("a.b.example.org:443", Ok(())),
        ("192.0.2.1", Ok(())),
        ("[::ffff:198.51.100.7]:5432", Ok(())),
        ("[2001:db8::5]", Ok(())),
        ("[2001:db8:1::5]:22", Ok(())),
        ("a.example.org", Err(Refusal::OtherPort)),
        ("198.51.100.7", Err(Refusal::OtherPort)),
        ("[2001:db8:1::5]", Err(Refusal::OtherPort)),
        ("example.org:443", Err(Refusal::NotListed)),
        ("badexample.org:443", Err(Refusal::NotListed)),
        ("x.api.example.com", Err(Refusal::NotListed)),
        ("api.example.com.example.net", Err(Refusal::NotListed)),
        ("192.0.3.1", Err(Refusal::NotListed)),
    ] {
        assert_eq!(rules.check(&at(authority)), verdict, "{authority}");
    }
}

#[test]
fn a_malformed_entry_is_a_problem_and_permits_nothing() {
    for entry in [
        "*",
        "*.com",
        "*example.com",
        "a.*.com",
        ".example.com",
        "https://example.com",
        "example.com/path",
        "example.com:0",
        "example.com:https",
        "a.example.com, example.com",
        "10.0.0",
        "10.0.0.0/33",
        "*.10.0.0.1",
        "user:secret@example.com",
    ] {
        let rules = rules(&[entry]);
        assert!(rules.problems.len() == 1 && !rules.problems[0].contains("secret"), "{entry}");
        assert_eq!(rules.check(&at("example.com")), Err(Refusal::NotListed));
    }
}

#[test]
fn a_special_address_needs_a_network_that_covers_it() {
    let special = "0.0.0.0 0.1.2.3 10.255.0.1 100.64.0.1 100.100.100.200 127.0.0.1 127.9.9.9 168.63.129.16 169.254.169.254 \
        169.254.170.2 172.16.0.1 172.31.255.255 192.0.0.192 192.0.2.1 192.88.99.1 192.168.1.1 198.19.0.1 198.51.100.1 \
        203.0.113.1 224.0.0.1 240.0.0.1 255.255.255.255 :: ::1 ::127.0.0.1 ::ffff:10.0.0.1 64:ff9b::a9fe:a9fe \
        64:ff9b:1::1 100::1 2001::1 2001:db8::1 2002:a9fe:a9fe::1 3fff::1 5f00::1 fd00:ec2::254 fe80::1 fec0::1 ff02::1";
    let own: IpAddr = "172.32.0.9".parse().unwrap();
    for address in special.split_whitespace().map(|address| address.parse().unwrap()).chain([own]) {
        let verdict = |entries: &[&str]| rules(entries).check_address(address, 443, &[own]);
        let network = ipnet::IpNet::from(address.to_canonical());

        assert_eq!(verdict(&["a.example.com"]), Err(Refusal::SpecialAddress), "{address}");
        assert_eq!(verdict(&["0.0.0.0/0", "::/0"]), Err(Refusal::SpecialAddress), "{address}");
        assert_eq!(
            verdict(&[&format!("[{network}]:80")]),
            Err(Refusal::SpecialAddress),
            "{address}"
        );
        assert_eq!(verdict(&[&network.supernet().unwrap().to_string()]), Ok(()), "{address}");
        assert_eq!(rules(&["0.0.0.0/0"]).depends_on_own(address, 443), address == own, "{address}");
        assert!(!rules(&[&network.to_string()]).depends_on_own(address, 443), "{address}");
    }
    for address in
        ["172.32.0.1", "100.128.0.1", "168.63.129.17", "223.255.255.255", "2001:200::1", "2a00::1"]
    {
        assert_eq!(
            rules(&[]).check_address(address.parse().unwrap(), 443, &[own]),
            Ok(()),
            "{address}"
        );
    }
}

#[test]
fn a_list_that_covers_a_registry_is_a_problem_and_the_registry_is_refused() {
    let settings: Settings = from_json(
        r#"{"package_registries": {"python": [{"url": "https://u:secret@Mirror.example.com/simple/"},
            {"url": "http://10.0.0.5:8080/", "dates_from": "https://dates.example.net/"}]}}"#,
    )
    .unwrap();
    for (entry, is_problem) in [
        ("mirror.example.com", true),
        ("*.example.com:443", true),
        ("mirror.example.com:80", true),
        ("dates.example.net", true),
        ("10.0.0.0/8", true),
        ("mirror.example.com:8443", false),
        ("10.0.0.0/8:443", false),
        ("0.0.0.0/0", false),
    ] {
        let rules = EgressRules::new(&policy(&[entry]), &settings);
        assert_eq!(!rules.problems.is_empty(), is_problem, "{entry}");
        assert!(!rules.problems.concat().contains("secret"));
        assert_eq!(rules.check(&at("mirror.example.com.:443")), Err(Refusal::Registry));
        assert_eq!(rules.check_address([10, 0, 0, 5].into(), 8080, &[]), Err(Refusal::Registry));
    }
}

#[test]
fn check_names_an_entry_that_opens_the_workers_loopback_or_a_metadata_service() {
    for (entry, opened) in [
        ("127.0.0.7", "loopback"),
        ("::1", "loopback"),
        ("fd00::/8", "metadata"),
        ("168.63.0.0/16", "metadata"),
    ] {
        assert!(rules(&[entry]).claims()[1].text.contains(opened), "{entry}");
    }
    assert_eq!(rules(&["10.0.0.0/8", "0.0.0.0/0"]).claims().len(), 1);
}

#[test]
fn a_pod_whose_list_has_only_networks_gets_no_proxy() {
    let pod = |is_enforced| Settings {
        network_policy: Some(Some(is_enforced).into()),
        ..Settings::default()
    };
    assert!(policy(&["192.0.2.0/24"]).needs_proxy(&Settings::default()));
    assert!(!policy(&["192.0.2.0/24"]).needs_proxy(&pod(true)));
    assert!(policy(&["192.0.2.0/24:443"]).needs_proxy(&pod(true)));
    assert!(!policy(&["a.example.com"]).needs_proxy(&pod(false)));
}

proptest! {
    #![proptest_config(common::seeded(2048))]

    #[test]
    fn what_the_standard_library_calls_special_is_refused(first in prop::sample::select(vec![0u8, 10, 127, 169, 172, 192, 198, 203, 224, 255]), rest: [u8; 3]) {
        let address = Ipv4Addr::new(first, rest[0], rest[1], rest[2]);
        let is_special = address.is_private() || address.is_loopback() || address.is_link_local()
            || address.is_multicast() || address.is_documentation() || address.is_broadcast();
        for form in [IpAddr::V4(address), address.to_ipv6_mapped().into()] {
            prop_assert!(!is_special || rules(&[]).check_address(form, 80, &[]).is_err());
        }
    }

    #[test]
    fn any_endpoint_is_plain_text_and_reads_back_the_same(written in r"[aX01x.:\[\]%@/\\ \n\x00é。*-]{0,12}|\PC{0,8}") {
        if let Some(endpoint) = Endpoint::parse(&written, Some(80)) {
            let shown = endpoint.to_string();
            prop_assert!(shown.chars().all(|c| c.is_ascii_alphanumeric() || "_-.:[]".contains(c)));
            prop_assert_eq!(Endpoint::parse(&shown, None), Some(endpoint));
        }
    }
}
