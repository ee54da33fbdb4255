"""Text on which a fast path is calibrated, and other text on which it is then checked."""

CALIBRATION_QUERIES = (
    "how long does sourdough need to rise",
    "Which treaty ended the war in 1648, and who signed it?",
    "python KeyError: 'user_id' after upgrade",
)
CALIBRATION_PASSAGES = (
    "The harbour was dredged in 1911, after two steamers ran aground within a month. Trade doubled "
    "over the next decade: timber and salted fish went out, while coal, cloth and machine parts "
    "came in. When the railway reached the coast, the warehouses were sold one by one, and today "
    "the largest of them houses a school of music and a small museum.",
    "We randomized 412 adults (mean age 57.3 years) to 20 mg daily or placebo for 24 weeks. Serum "
    "LDL cholesterol fell by 31% in the treated group (95% CI 27-35; P < 0.001), and expression of "
    "the hepatic receptor rose. Muscle pain was reported by 4.1% and 3.8% of patients.",
    'To rotate a key, open Settings > Security and choose "New token". The old token keeps '
    "working for 24 hours! If a request fails with HTTP 401, check that your client sends the "
    "header, e.g. curl -H 'X-Token: abc123'. You can't restore a deleted token; just make another.",
)
CHECK_QUERIES = (
    "why do leaves change colour in autumn",
    "Can I cancel my subscription before the renewal date?",
    "tallest lighthouse in France",
    "What does error 0x80070057 mean when a backup fails?",
)
CHECK_PASSAGES = (
    "As days shorten, trees stop replacing chlorophyll. The green fades and uncovers yellow "
    "pigments that were there all summer, while sugars trapped in the leaf are turned into reds. "
    "Bright days and cool nights give the strongest colours; an early frost ends the display.",
    "Either party may end this agreement with 30 days' written notice. Fees already paid are not "
    "refunded, except where the service was unavailable for more than 72 hours in one calendar "
    "month (see section 9.2). Your files stay available for export until 1 March.",
    "The midfielder, 24, joined the club in January for a reported fee of $3.5 million. She scored "
    "twice on her debut, missed six weeks with a torn hamstring, and returned in time for the "
    "final, which was decided on penalties in front of 41,200 people.",
)
OTHER_LANGUAGES = (
    "Die Brücke über den Fluss wurde im Frühjahr gesperrt, weil ein Pfeiler Risse zeigte. Bis zum "
    "Herbst fährt deshalb alle zwanzig Minuten eine Fähre.",
    "El museo abre de martes a domingo, y la entrada es gratuita para los menores de doce años.",
    "Поезд отправляется в семь часов утра и прибывает в столицу поздно вечером.",
    "图书馆周一闭馆，其他时间从上午九点开放到晚上八点。",
    "تفتح المكتبة أبوابها في الصباح وتغلق عند غروب الشمس.",
)
