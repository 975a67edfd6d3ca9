//! The releases to take in place of one that an advisory hides.

use crate::ecosystems::registry::{Hide, Protocol, RegistryFile};

/// Fills in the ways round each advisory of a filtered page. `files` come oldest version first.
pub(in crate::gateway) fn note_clean_releases(files: &mut [RegistryFile], protocol: &dyn Protocol) {
    if !files.iter().any(|file| matches!(file.hidden, Some(Hide::Advisory(_)))) {
        return;
    }
    let is_ordinary = |file: &RegistryFile| {
        file.is_usable && !file.is_discouraged && !protocol.is_prerelease(&file.version)
    };
    // A lock keeps out every other release, though the project could move to one.
    let is_clean = |file: &RegistryFile| matches!(file.hidden, None | Some(Hide::NotLocked(_)));
    let mut before = None;
    for file in files.iter_mut() {
        if let Some(Hide::Advisory(flagged)) = &mut file.hidden {
            flagged.clean = [before.clone(), None];
        } else if is_clean(file) && is_ordinary(file) {
            before = Some(file.version.clone());
        }
    }
    let (mut after, mut young_fix) = (None, None);
    for file in files.iter_mut().rev() {
        let (is_ordinary, is_clean) = (is_ordinary(file), is_clean(file));
        match &mut file.hidden {
            Some(Hide::Advisory(flagged)) => {
                flagged.clean[1].clone_from(&after);
                flagged.young_fix.clone_from(&young_fix);
            }
            _ if !is_ordinary => {}
            Some(Hide::TooYoung(age)) if after.as_ref() != Some(&file.version) => {
                young_fix = Some((file.version.clone(), age.clone()));
            }
            _ if is_clean => (after, young_fix) = (Some(file.version.clone()), None),
            _ => {}
        }
    }
}
