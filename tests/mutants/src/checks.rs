//! Finds the checks in a source file, and puts a switch on each.

use std::ops::Range;
use syn::spanned::Spanned;
use syn::visit::{self, Visit};
use syn::{Attribute, BinOp, Block, Expr, Signature, Stmt};

/// Functions whose first argument must hold.
const REQUIRING: [&str; 3] = ["require", "holds", "check"];
/// Calls that refuse nothing, and on which a rule rests all the same.
const DUTIES: [&str; 19] = [
    "complete",
    "drop_shadows",
    "drop_stale_bytes",
    "erase",
    "fill",
    "flush_predictors",
    "flush_tlbs",
    "mark_restored",
    "note_write",
    "publish_spaces",
    "retain",
    "revoke",
    "settle",
    "synthesize",
    "unmap",
    "wipe_stack",
    "withdraw_from_enclaves",
    "zero_page",
    "zeroize",
];

pub struct Check {
    pub line: usize,
    /// The file, the function and the check's own text.
    pub name: String,
}

struct Finder<'a> {
    path: &'a str,
    source: &'a str,
    function: String,
    checks: &'a mut Vec<Check>,
    /// Each range gets a text before it and one after it. Outer ones come first.
    wraps: Vec<(Range<usize>, String, &'static str)>,
}

/// Gives `source` with the switches. A check's number is its place in `checks`.
pub fn switched(path: &str, source: &str, checks: &mut Vec<Check>) -> syn::Result<String> {
    let mut finder = Finder {
        path,
        source,
        function: String::new(),
        checks,
        wraps: Vec::new(),
    };
    finder.visit_file(&syn::parse_file(source)?);
    finder
        .wraps
        .sort_by_key(|(range, ..)| usize::MAX - range.len());
    let wraps = finder.wraps.iter();
    let ends = wraps.clone().rev().map(|(range, _, end)| (range.end, *end));
    let mut texts: Vec<_> =
        (ends.chain(wraps.map(|(range, start, _)| (range.start, &start[..])))).collect();
    texts.sort_by_key(|&(at, _)| at);
    let mut result = source.to_string();
    for (at, text) in texts.into_iter().rev() {
        result.insert_str(at, text);
    }
    Ok(result)
}

fn callee(call: &Expr) -> Option<String> {
    match call {
        Expr::MethodCall(call) => Some(call.method.to_string()),
        Expr::Call(call) => match &*call.func {
            Expr::Path(function) => Some(function.path.get_ident()?.to_string()),
            _ => None,
        },
        _ => None,
    }
}

fn is_one_of(call: &Expr, names: &[&str]) -> bool {
    callee(call).is_some_and(|name| names.contains(&&*name))
}

fn is_and(expression: &Expr) -> bool {
    matches!(expression, Expr::Binary(both) if matches!(both.op, BinOp::And(_)))
}

fn is_or(expression: &Expr) -> bool {
    matches!(expression, Expr::Binary(either) if matches!(either.op, BinOp::Or(_)))
}

impl Finder<'_> {
    fn text(&self, node: &impl Spanned) -> &str {
        &self.source[node.span().byte_range()]
    }

    fn add(&mut self, node: &impl Spanned, switch: &str) {
        let range = node.span().byte_range();
        if self.wraps.iter().any(|(other, ..)| *other == range) {
            return;
        }
        let words: Vec<_> = self.text(node).split_whitespace().collect();
        let name = format!("{} {}: {}", self.path, self.function, words.join(" "));
        let call = format!("nestedsgx_abi::switch::{switch}({}", self.checks.len());
        let (before, after) = match switch {
            "off" => (format!("if !{call}) {{ "), " }"),
            _ => (format!("{call}, "), ")"),
        };
        self.wraps.push((range, before, after));
        let line = node.span().start().line;
        self.checks.push(Check { line, name });
    }

    /// Each part of a condition is a check of its own.
    fn add_parts(&mut self, condition: &Expr, joins: fn(&Expr) -> bool, switch: &str) {
        match condition {
            Expr::Paren(inner) => self.add_parts(&inner.expr, joins, switch),
            Expr::Binary(parts) if joins(condition) => {
                self.add_parts(&parts.left, joins, switch);
                self.add_parts(&parts.right, joins, switch);
            }
            _ => self.add(condition, switch),
        }
    }

    fn must_hold(&mut self, condition: &Expr) {
        self.add_parts(condition, is_and, "pass");
    }

    fn must_not_hold(&mut self, condition: &Expr) {
        self.add_parts(condition, is_or, "spare");
    }

    fn refuses(&self, branch: &impl Spanned) -> bool {
        let has = |word: &str| self.text(branch).contains(word);
        let gives_early = has("return Some(") || has("return Ok(") && !has("return Ok(())");
        has("Err(") || has(".fail(") || has("return") && !gives_early
    }

    /// Tests, and the key server's client, are left alone.
    fn is_left_out(&self, attributes: &[Attribute]) -> bool {
        let left_out = ["#[cfg(test)]", "#[cfg(feature = \"kds\")]"];
        (attributes.iter()).any(|attribute| left_out.contains(&self.text(attribute)))
    }

    fn visit_function(&mut self, signature: &Signature, body: &Block) {
        if signature.constness.is_some() {
            return;
        }
        self.function = signature.ident.to_string();
        match body.stmts.last() {
            Some(Stmt::Expr(result, None)) if is_and(result) => self.must_hold(result),
            Some(Stmt::Expr(result, None)) if is_or(result) => self.must_not_hold(result),
            _ => {}
        }
        self.visit_block(body);
    }
}

impl<'ast> Visit<'ast> for Finder<'_> {
    fn visit_item(&mut self, item: &'ast syn::Item) {
        match item {
            syn::Item::Fn(function) => self.visit_function(&function.sig, &function.block),
            syn::Item::Impl(block) if !self.is_left_out(&block.attrs) => {
                self.visit_item_impl(block);
            }
            syn::Item::Mod(module) if !self.is_left_out(&module.attrs) => {
                self.visit_item_mod(module);
            }
            _ => {}
        }
    }

    fn visit_impl_item(&mut self, item: &'ast syn::ImplItem) {
        if let syn::ImplItem::Fn(function) = item {
            self.visit_function(&function.sig, &function.block);
        }
    }

    fn visit_stmt(&mut self, statement: &'ast Stmt) {
        match statement {
            Stmt::Expr(Expr::Try(tried), Some(_)) => {
                let is_result = !is_one_of(&tried.expr, &["ok", "scan"])
                    && !matches!(*tried.expr, Expr::Macro(_));
                let requires =
                    is_one_of(&tried.expr, &REQUIRING) && matches!(*tried.expr, Expr::Call(_));
                if is_result && !requires {
                    self.add(&tried.expr, "ok");
                }
            }
            Stmt::Expr(call, Some(_)) if is_one_of(call, &DUTIES) => self.add(statement, "off"),
            Stmt::Local(local) => match &local.init {
                Some(value) if is_and(&value.expr) => self.must_hold(&value.expr),
                _ => {}
            },
            _ => {}
        }
        visit::visit_stmt(self, statement);
    }

    fn visit_arm(&mut self, arm: &'ast syn::Arm) {
        match &arm.guard {
            Some((_, guard)) if self.refuses(&arm.body) => self.must_not_hold(guard),
            Some((_, guard)) if !self.text(&arm.body).contains(".pass(") => self.must_hold(guard),
            _ => {}
        }
        visit::visit_arm(self, arm);
    }

    fn visit_expr(&mut self, expression: &'ast Expr) {
        match expression {
            Expr::Call(call) if is_one_of(expression, &REQUIRING) && call.args.len() == 2 => {
                self.must_hold(&call.args[0]);
            }
            Expr::MethodCall(call) => match (&*call.method.to_string(), call.args.first()) {
                ("check", Some(condition)) if self.text(condition).contains(".page.") => {
                    self.must_hold(condition);
                }
                ("then" | "then_some", _) => self.must_hold(&call.receiver),
                ("filter", Some(Expr::Closure(test))) => self.must_hold(&test.body),
                _ => {}
            },
            // A condition beside the refusal that it earns.
            Expr::Tuple(pair)
                if pair.elems.len() == 2 && self.text(&pair.elems[1]).starts_with("PEER_") =>
            {
                self.must_hold(&pair.elems[0]);
            }
            Expr::If(branch) if self.refuses(&branch.then_branch) => match &*branch.cond {
                Expr::Let(test) if self.text(&test.pat).starts_with("Some") => {
                    self.add(&test.expr, "none");
                }
                Expr::Let(test) if self.text(&test.pat).starts_with("Err") => {
                    self.add(&test.expr, "ok");
                }
                Expr::Let(_) => {}
                condition => self.must_not_hold(condition),
            },
            Expr::Closure(test) if is_and(&test.body) => self.must_hold(&test.body),
            _ => {}
        }
        visit::visit_expr(self, expression);
    }
}
