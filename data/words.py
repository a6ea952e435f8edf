"""Word lists behind the token flags. They help to find a request; matching text needs none."""

import regex

from longreach.common.sentences import SCRIPT_STOP, TITLES


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


QUESTION_WORDS = _words("""
    who whom whose what which when where why how
    wer wen wem wessen was welche welcher welches wann wo warum wie
    qui que quel quelle quand où pourquoi combien quién qué cuál cuándo dónde cómo cuánto cuántos
    кто что какой какая какие когда где почему сколько как
    ما ماذا متى أين كم كيف لماذا هل
""")

LOOKUP_VERBS = _words("""
    tell give find name state quote show identify answer say look report provide return please question q
    nenne sag finde dime donne назови назовите найди скажи
""")

# Question words that stand anywhere in a sentence, and often without a question mark. Matched inside a token.
UNSPACED_QUESTION_WORDS = _words("อะไร ใคร ที่ไหน เท่าไร เท่าไหร่ เท่าใด เมื่อใด เมื่อไร ทำไม อย่างไร กี่")

# Orders to write the text anew. They open a request, and text that stood twice would be written twice.
EDITING_VERBS = _words("""
    copy repeat reproduce rewrite rephrase paraphrase edit correct fix proofread refactor convert sort translate
    summarise summarize übersetze traduis traduce переведи 翻译 改写 总结
""")

# Text that stood twice would be counted or listed twice.
COUNTING_WORDS = _words("many often count total list all every viele combien cuántos cuántas сколько 多少 几")

# Marks that a tokenizer may cut into bytes: commas, and the sentence ends of Unicode's first plane.
MARKS = _words("， ； 、 ،") | frozenset(regex.findall(SCRIPT_STOP, "".join(map(chr, range(2**16)))))

FUNCTION_WORDS = (
    QUESTION_WORDS
    | LOOKUP_VERBS
    | _words("""
        a an the this that these those it its they them their he him his she her i me my we us our you your there
        is are was were be been being am do does did has have had can could will would shall should may might must
        of in on at to for from by with about as into than and or but if so not no many much some any 's s
        text document passage article above below following according based briefly
        story piece author writer narrator characters people topic subject main key point points idea ideas message
        happened happens going mean means think mentioned said says important
    """)
)

ABBREVIATIONS = _words("Jr Sr No Mt Gen Col Capt Rev") | frozenset(TITLES)
