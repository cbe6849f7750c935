//! Directives of modules and functions, such as `.maxntid 256`.

use strum::{Display, EnumString};
use warpguard_ptx as ptx;

/// A directive's name. Those that passes ask about are spelled as in PTX, and all others are
/// `Other`.
#[derive(Debug, Clone, PartialEq, Eq, Display, EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum DirectiveKind {
    Maxntid,
    Reqntid,
    Minnctapersm,
    Maxnreg,
    Noreturn,
    Reqnctapercluster,
    Explicitcluster,
    Blocksareclusters,
    Maxclusterrank,
    File,
    Loc,
    Pragma,
    #[strum(default)]
    Other(String),
}

impl DirectiveKind {
    /// Whether a kernel with this directive always runs in clusters of blocks.
    pub fn requires_clusters(&self) -> bool {
        use DirectiveKind::*;
        matches!(self, Reqnctapercluster | Explicitcluster | Blocksareclusters)
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Directive {
    pub kind: DirectiveKind,
    /// All that follows its name, as written.
    pub text: String,
}

impl Directive {
    pub fn new(kind: DirectiveKind, values: &[u32]) -> Directive {
        let values: Vec<String> = values.iter().map(u32::to_string).collect();
        Directive { kind, text: values.join(", ") }
    }

    pub(crate) fn from_ptx(directive: &ptx::Directive) -> Directive {
        Directive { kind: directive.name.as_str().into(), text: directive.text.clone() }
    }

    pub(crate) fn to_ptx(&self) -> ptx::Directive {
        ptx::Directive { name: self.kind.to_string(), text: self.text.clone() }
    }
}
