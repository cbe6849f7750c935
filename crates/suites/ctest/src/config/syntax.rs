//! The little that is needed of clang's syntax tree.

use crate::compile::{Toolchain, Unit};
use crate::{Error, Result};
use serde::Deserialize;
use std::ops::Range;

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Node {
    pub id: String,
    pub kind: String,
    pub name: String,
    range: Span,
    #[serde(rename = "type")]
    ty: Type,
    pub storage_class: String,
    pub tag_used: String,
    pub is_bitfield: bool,
    pub complete_definition: bool,
    /// What a name in an expression or a type stands for.
    #[serde(alias = "decl")]
    pub referenced_decl: Option<Box<Node>>,
    pub inner: Vec<Node>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Type {
    qual_type: String,
    desugared_qual_type: Option<String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Span {
    end: Place,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Place {
    offset: Option<usize>,
    tok_len: usize,
    included_from: Option<serde::de::IgnoredAny>,
    spelling_loc: Option<Box<Place>>,
}

impl Node {
    pub fn of(unit: &Unit, clang: &Toolchain) -> Result<Node> {
        let text = clang.apply(unit, &["-fsyntax-only", "-Xclang", "-ast-dump=json"])?;
        let mut reader = serde_json::Deserializer::from_slice(&text);
        reader.disable_recursion_limit();
        Node::deserialize(&mut reader)
            .map_err(|cause| Error::Target(format!("clang's syntax tree can't be read: {cause}")))
    }

    /// The node's type as the source writes it.
    pub fn type_name(&self) -> &str {
        &self.ty.qual_type
    }

    /// The node's type, with the outer typedefs resolved.
    pub fn plain_type(&self) -> &str {
        self.ty.desugared_qual_type.as_deref().unwrap_or(&self.ty.qual_type)
    }

    /// The bytes of its last token, if the file itself spells `token` there.
    pub fn last_token(&self, text: &[u8], token: &str) -> Option<Range<usize>> {
        let place = self.range.end.spelling_loc.as_deref().unwrap_or(&self.range.end);
        let range = place
            .offset
            .filter(|_| place.included_from.is_none())
            .map(|at| at..at + place.tok_len)?;
        (text.get(range.clone())? == token.as_bytes()).then_some(range)
    }

    /// This node and all below it, breadth first.
    pub fn all(&self) -> impl Iterator<Item = &Node> {
        let mut queue = std::collections::VecDeque::from([self]);
        std::iter::from_fn(move || queue.pop_front().inspect(|node| queue.extend(&node.inner)))
    }

    /// An expression, less its parentheses and implicit casts.
    pub fn bare(&self) -> &Node {
        match (self.kind.as_str(), &self.inner[..]) {
            ("ImplicitCastExpr" | "ParenExpr", [inner]) => inner.bare(),
            _ => self,
        }
    }
}
