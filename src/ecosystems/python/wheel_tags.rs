//! Whether a wheel is for the sandbox's interpreter and platform.
//!
//! The installer decides what it takes. This only tells whether a hidden file was one that it could have.

use crate::ecosystems::registry::Platform;
use crate::text::pattern;

pub(super) fn is_compatible(filename: &str, platform: &Platform) -> bool {
    let fact = |name: &str| platform.get(name).map_or("", String::as_str);
    let Some(minor) =
        fact("python_version").strip_prefix("3.").and_then(|minor| minor.parse::<u32>().ok())
    else {
        return true;
    };
    let mut tags = filename.trim_end_matches(".whl").rsplit('-').map(|set| set.split('.'));
    let (Some(mut systems), Some(abis), Some(mut pythons)) =
        (tags.next(), tags.next(), tags.next())
    else {
        return false;
    };
    let is_at_most = |tag: &str, prefix: &str| {
        tag.strip_prefix(prefix).is_some_and(|rest| {
            rest.is_empty() || rest.parse().is_ok_and(|rest: u32| rest <= minor)
        })
    };
    let runs = |python: &str| {
        abis.clone().any(|abi| match abi {
            "none" => is_at_most(python, "py3") || python == fact("interpreter_tag"),
            "abi3" => is_at_most(python, "cp3") && fact("implementation_name") == "cpython",
            _ => {
                python == fact("interpreter_tag")
                    && (!abi.starts_with("cp") || abi == fact("abi_tag"))
            }
        })
    };
    let glibc = fact("glibc").strip_prefix("2.").and_then(|minor| minor.parse::<u32>().ok());
    let loads = |system: &str| {
        let linux = pattern!(r"^(linux|musllinux_\d+_\d+|manylinux\d+|manylinux_2_(\d+))_(.+)$")
            .captures(system);
        system == "any"
            || linux.is_some_and(|tag| {
                let needed = tag.get(2).and_then(|minor| minor.as_str().parse().ok()).unwrap_or(0);
                tag.get(3).is_some_and(|machine| machine.as_str() == fact("platform_machine"))
                    && match glibc {
                        Some(glibc) => !system.starts_with("musl") && needed <= glibc,
                        None => !system.starts_with("many"),
                    }
            })
    };
    pythons.any(runs) && systems.any(loads)
}
