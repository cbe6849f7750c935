//! Writes the copies of the sources that talk to `watch.c`. Every line keeps its number.

use super::parse::Origin;
use super::syntax::Node;
use super::{Count, Interface, TypedField};
use crate::compile::{Author, Unit};
use crate::{Error, Result};
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;

const HEADER: &str = include_str!("../../c/watch.h");

/// The flags with which `#include "..."` finds what lies beside `file`.
pub(super) fn quote_folder(file: &Path) -> [OsString; 2] {
    ["-iquote".into(), Path::new(".").join(file.parent().unwrap_or(file)).into()]
}

/// A source file and the changes to it. `before` and `after` are added at its start and end.
struct File<'a> {
    tree: &'a Node,
    text: Vec<u8>,
    /// What replaces each range of bytes.
    edits: BTreeMap<(usize, usize), String>,
    before: String,
    after: String,
}

/// A variable, or a value in a call's macro, as C names it.
struct Place<'a> {
    name: &'a str,
    ty: &'a str,
}

impl Place<'_> {
    /// The declaration of `view`, and the last two arguments for `watch.c`.
    fn view(
        &self,
        view: &str,
        number: usize,
        typed: &TypedField,
    ) -> std::result::Result<(String, String), String> {
        let Place { name, ty } = self;
        let is_pointer = ty
            .trim_end_matches(|letter: char| letter.is_alphabetic() || "_ ".contains(letter))
            .ends_with('*');
        let leaves = &typed.leaves;
        let element_dimensions =
            leaves[0].0.split('.').next().unwrap_or_default().matches('[').count();
        let depth =
            if is_pointer { 1 } else { ty.matches('[').count().saturating_sub(element_dimensions) };
        if depth == 0 && typed.count != Count::One
            || depth > 0 && !is_pointer && typed.count == Count::One
        {
            return Err(format!(
                "`{}` doesn't fit the program's `{ty}`: only one of them is an array",
                typed.field.name
            ));
        }
        let element = format!("{name}{}", "[0]".repeat(depth));
        let leaf = |(path, _, count): &(String, _, usize)| {
            let offset = format!("__builtin_offsetof(struct {view}_box, warpguard_element{path})");
            format!("{{{offset}, WARPGUARD_KIND({element}{path}), {count}}}")
        };
        let (rule, length) = match typed.count {
            Count::One => ("FIXED", 1),
            Count::Fixed(count) => ("FIXED", count as usize),
            Count::ByInput(input) => ("BY_INPUT", input),
            Count::ByResult(result) => ("BY_RESULT", result),
            Count::Text => ("STRING", 0),
        };
        let declaration = format!(
            "struct {view}_box {{ __typeof__({element}) warpguard_element; }}; static const struct warpguard_leaf {view}_leaves[] = {{{}}}; \
             static const struct warpguard_view {view} = {{\"{}\", {number}, WARPGUARD_{rule}, {length}, sizeof({element}), {}, {view}_leaves}};",
            leaves.iter().map(leaf).collect::<Vec<_>>().join(", "),
            typed.field.name,
            leaves.len(),
        );
        Ok((
            declaration,
            format!("&{name}, {}", if is_pointer { "0".into() } else { format!("sizeof({name})") }),
        ))
    }
}

/// A variable, and for one of `main`, the statement that declares it.
type Declaration<'a> = (&'a Node, Option<&'a Node>);

/// The variables of that name: in the outermost block of `main`, global, and in inner blocks.
fn candidates<'a>(tree: &'a Node, name: &str) -> [Vec<Declaration<'a>>; 3] {
    let is_it = |node: &&Node| {
        node.kind == "VarDecl" && node.name == name && node.storage_class != "extern"
    };
    let mains = tree.inner.iter().filter(|node| node.kind == "FunctionDecl" && node.name == "main");
    let mut blocks = mains.flat_map(Node::all).filter(|node| node.kind == "CompoundStmt");
    let within = |block: &'a Node| {
        let statements = block.inner.iter().filter(|node| node.kind == "DeclStmt");
        statements.filter_map(move |node| Some((node.inner.iter().find(is_it)?, Some(node))))
    };
    let outer = blocks.next().into_iter().flat_map(within).collect();
    let global = tree.inner.iter().rfind(is_it).map(|node| (node, None));
    [outer, global.into_iter().collect(), blocks.flat_map(within).collect()]
}

/// Adds the code that sets or watches the variable `name`. Returns `false` if the program has no
/// such variable.
fn variable(
    files: &mut [File],
    name: &str,
    number: usize,
    typed: &TypedField,
    is_input: bool,
) -> std::result::Result<bool, String> {
    let view = format!("warpguard_{}{number}", if is_input { "input" } else { "result" });
    let code = |node: &Node| {
        let ty = node.plain_type();
        if is_input && ty.rsplit('*').next().is_some_and(|qualifiers| qualifiers.contains("const"))
        {
            return Err(format!("`{name}` is constant, so a case can't set it"));
        }
        let (declaration, place) = Place { name, ty }.view(&view, number, typed)?;
        Ok(format!(
            " {declaration} warpguard_{}(&{view}, {place});",
            if is_input { "assign" } else { "watch" }
        ))
    };
    let all: Vec<_> = files.iter().map(|file| candidates(file.tree, name)).collect();
    let of_rank = |rank: usize| {
        all.iter()
            .enumerate()
            .flat_map(|(at, candidates)| candidates[rank].iter().map(move |found| (at, *found)))
            .collect::<Vec<_>>()
    };
    let (file, (node, statement)) =
        match (0..3).map(of_rank).find(|found| !found.is_empty()).as_deref() {
            None => return Ok(false),
            Some(&[(at, found)]) => (&mut files[at], found),
            Some(_) => {
                return Err(format!(
                    "the program has several variables `{name}`; rename all but one"
                ));
            }
        };
    let mut code = code(node)?;
    let Some(statement) = statement else {
        file.after +=
            &format!("\n__attribute__((constructor)) static void {view}_start(void) {{{code} }}\n");
        return Ok(true);
    };
    let end = statement.last_token(&file.text, ";");
    let end =
        end.ok_or(format!("`{name}` is declared in a header, where it can't be reached"))?.end;
    if !is_input {
        code += &format!(
            " const struct warpguard_view *{view}_end __attribute__((cleanup(warpguard_keep), unused)) = &{view};"
        );
    } else if statement
        .all()
        .filter_map(|used| used.referenced_decl.as_ref())
        .any(|used| used.id == node.id)
    {
        return Err(format!(
            "`{name}` is used in the statement that declares it, before a case can set it; declare it alone"
        ));
    }
    *file.edits.entry((end, end)).or_default() += &code;
    Ok(true)
}

/// Wraps each call of `function`, and gives their number.
fn calls(
    file: &mut File,
    function: &str,
    results: &[(usize, &TypedField)],
) -> std::result::Result<usize, String> {
    let mut count = 0;
    for call in file.tree.all().filter(|node| node.kind == "CallExpr") {
        let (callee, arguments) = (call.inner[0].bare(), &call.inner[1..]);
        if callee
            .referenced_decl
            .as_ref()
            .is_none_or(|callee| callee.kind != "FunctionDecl" || callee.name != function)
        {
            continue;
        }
        let token = callee
            .last_token(&file.text, function)
            .filter(|span| file.text[span.end..].trim_ascii_start().starts_with(b"("));
        let token = token.ok_or(format!(
            "a call of `{function}` is in a header or is pasted together, where it can't be reached"
        ))?;
        let name = format!("WARPGUARD_CALL_{}", token.start);
        if file.edits.insert((token.start, token.end), name.clone()).is_some() {
            continue;
        }
        let params: Vec<String> =
            (0..arguments.len()).map(|at| format!("warpguard_given{at}")).collect();
        let (mut passed, mut first, mut last) = (params.clone(), String::new(), String::new());
        for &(number, typed) in results {
            let (mut place, mut ty) = ("warpguard_value".to_owned(), call.plain_type());
            if let Origin::Argument(_, at) = typed.field.origin {
                let argument = arguments.get(at).ok_or(format!(
                    "a call of `{function}` has only {} arguments",
                    arguments.len()
                ))?;
                if argument.plain_type().ends_with('*')
                    && !argument
                        .all()
                        .any(|node| ["DeclRefExpr", "StringLiteral"].contains(&node.kind.as_str()))
                {
                    // A null pointer has nothing to keep.
                    continue;
                } else if argument.bare().plain_type().ends_with("void *") {
                    return Err(format!(
                        "a call of `{function}` is given a `void *`, which has no value"
                    ));
                }
                // A pointer keeps its own type, also where the parameter is `void *`.
                ty = if argument.plain_type().ends_with('*') { "*" } else { argument.plain_type() };
                place = format!("warpguard_argument{at}");
                if passed[at] != place {
                    first += &format!("__auto_type {place} = ({}); ", params[at]);
                    passed[at] = place.clone();
                }
            } else if ty == "void" {
                return Err(format!("`{function}` returns nothing"));
            }
            let view = format!("warpguard_result{number}");
            let (declaration, place) = Place { name: &place, ty }.view(&view, number, typed)?;
            last += &format!(
                "{{ {declaration} const struct warpguard_view *{view}_end = &{view}; warpguard_watch(&{view}, {place}); warpguard_keep(&{view}_end); }} "
            );
        }
        let (keep, give) = if call.plain_type() == "void" {
            ("", "(void)0")
        } else {
            ("__auto_type warpguard_value = ", "warpguard_value")
        };
        file.before += &format!(
            "#define {name}({}) __extension__ ({{ {first}{keep}{function}({}); {last}{give}; }})\n",
            params.join(", "),
            passed.join(", ")
        );
        count += 1;
    }
    Ok(count)
}

/// Writes the rewritten sources, and returns them together with `watch.c`.
pub(super) fn sources(
    interface: &Interface,
    config: &Path,
    units: &[Unit],
    trees: &[Node],
    folder: &Path,
) -> Result<Vec<Unit>> {
    let file = |(unit, tree): (&Unit, _)| {
        let text = std::fs::read(&unit.path).map_err(Error::file(&unit.path))?;
        Ok(File { tree, text, edits: BTreeMap::new(), before: String::new(), after: String::new() })
    };
    let mut files = units.iter().zip(trees).map(file).collect::<Result<Vec<_>>>()?;
    let mut functions = BTreeMap::<&str, Vec<(usize, &TypedField)>>::new();
    for (fields, is_input) in [(&interface.inputs, true), (&interface.results, false)] {
        for (number, typed) in fields.iter().enumerate() {
            let at = |problem| Error::at(config, typed.field.line, problem);
            match &typed.field.origin {
                Origin::Argv(_) => {}
                Origin::Return(name) | Origin::Argument(name, _) => {
                    functions.entry(name).or_default().push((number, typed))
                }
                Origin::Variable(name) => {
                    let is_found =
                        variable(&mut files, name, number, typed, is_input).map_err(at)?;
                    if !is_found && (!is_input || !interface.is_length(number)) {
                        return Err(at(format!(
                            "the program has no variable `{name}`, globally or in a block of `main`"
                        )));
                    }
                }
            }
        }
    }
    for (function, mut results) in functions {
        // A length is kept before its array.
        results.sort_by_key(|(_, typed)| typed.count != Count::One);
        let at = |problem| Error::at(config, results[0].1.field.line, problem);
        if files
            .iter_mut()
            .map(|file| calls(file, function, &results))
            .sum::<std::result::Result<usize, _>>()
            .map_err(at)?
            == 0
        {
            return Err(at(format!("the program never calls `{function}` by its name")));
        }
    }

    let header = Unit::written(folder, "watch.h", HEADER)?.path;
    let (count, has_values) = (interface.results.len(), u8::from(interface.has_values()));
    let sizes = format!(
        "#define WARPGUARD_RESULTS {count}\n#define WARPGUARD_HAS_VALUES {has_values}\n#include \"watch.h\"\n"
    );
    let mut all = vec![Unit::written(folder, "watch.c", sizes + include_str!("../../c/watch.c"))?];
    for (at, (file, unit)) in files.into_iter().zip(units).enumerate() {
        let name: String = unit
            .path
            .as_os_str()
            .as_encoded_bytes()
            .iter()
            .map(|byte| format!("\\{byte:03o}"))
            .collect();
        let mut text = format!("{}#line 1 \"{name}\"\n", file.before).into_bytes();
        let mut done = if file.text.starts_with("\u{feff}".as_bytes()) { 3 } else { 0 };
        for ((start, end), new) in file.edits {
            text.extend([&file.text[done..start], new.as_bytes()].concat());
            done = end;
        }
        text.extend([&file.text[done..], file.after.as_bytes()].concat());
        // Alone in its folder, so that it includes none of warpguard's files by mistake.
        let alone = tempfile::tempdir_in(folder).map_err(Error::file(folder))?.keep();
        let path = Unit::written(&alone, &format!("warpguard-{at}.c"), text)?.path;
        let flags =
            quote_folder(&unit.path).into_iter().chain(["-include".into(), header.clone().into()]);
        all.push(Unit {
            path,
            flags: flags.chain(unit.flags.clone()).collect(),
            author: Author::User,
        });
    }
    Ok(all)
}
