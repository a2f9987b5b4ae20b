//! Board entries as HTML that can only format: an agent's own HTML stays text, and nothing is fetched.

use pulldown_cmark::{Event, HeadingLevel, Options, Parser, Tag, TagEnd, html};

pub fn to_html(markdown: &str) -> String {
    let mut links = Vec::new();
    let harmless = |event| match event {
        Event::Html(text) | Event::InlineHtml(text) => Event::Text(text),
        Event::Start(Tag::HtmlBlock) => Event::Start(Tag::Paragraph),
        Event::End(TagEnd::HtmlBlock) => Event::End(TagEnd::Paragraph),
        Event::Start(Tag::Link { link_type, dest_url, title, id } | Tag::Image { link_type, dest_url, title, id }) => {
            let is_web = dest_url.starts_with("https://") || dest_url.starts_with("http://");
            links.push((!is_web).then(|| format!(" ({dest_url})")));
            if is_web { Event::Start(Tag::Link { link_type, dest_url, title, id }) } else { Event::Text("".into()) }
        }
        Event::End(TagEnd::Link | TagEnd::Image) => {
            links.pop().flatten().map_or(Event::End(TagEnd::Link), |target| Event::Text(target.into()))
        }
        // An entry must not pass for a heading of the page's own.
        Event::Start(Tag::Heading { .. }) => {
            Event::Start(Tag::Heading { level: HeadingLevel::H5, id: None, classes: Vec::new(), attrs: Vec::new() })
        }
        Event::End(TagEnd::Heading(_)) => Event::End(TagEnd::Heading(HeadingLevel::H5)),
        Event::SoftBreak => Event::HardBreak,
        event => event,
    };
    let (text, mut page) = (crate::text::printable(markdown), String::new());
    html::push_html(
        &mut page,
        Parser::new_ext(&text, Options::ENABLE_TABLES | Options::ENABLE_STRIKETHROUGH).map(harmless),
    );
    page
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_can_format_and_do_nothing_else() {
        assert_eq!(
            to_html("**a** [b](https://example.org)"),
            "<p><strong>a</strong> <a href=\"https://example.org\">b</a></p>\n"
        );
        assert_eq!(to_html("[b](javascript:x) <img src=x>"), "<p>b (javascript:x) &lt;img src=x&gt;</p>\n");
        assert_eq!(to_html("![b](https://example.org/pixel)"), "<p><a href=\"https://example.org/pixel\">b</a></p>\n");
        assert_eq!(to_html("<script>x</script>"), "<p>&lt;script&gt;x&lt;/script&gt;</p>\n");
    }
}
